// The library bound with nanobind, or else with pybind11. Each uses its own means: a destructor,
// keep_alive, and the object's critical section.
#include <stdexcept>

extern "C" {
struct thing;
thing *parent_new(), *child_new(thing *);
void thing_free(thing *), thing_call(thing *);
}

struct Thing {
    thing *pointer;
    Thing() : pointer(parent_new()) {}
    explicit Thing(Thing *parent) : pointer(child_new(parent->pointer)) {}
    ~Thing() { close(); }
    void close()
    {
        if (pointer)
            thing_free(pointer);
        pointer = nullptr;
    }
    void call()
    {
        if (!pointer)
            throw std::invalid_argument("closed");
        thing_call(pointer);
    }
};

#ifdef NB_FREE_THREADED
#include <nanobind/nanobind.h>
namespace nb = nanobind;

NB_MODULE(with_nanobind, module)
{
    nb::class_<Thing>(module, "Thing", nb::dynamic_attr())
        .def(nb::init<>())
        .def(nb::init<Thing *>(), nb::keep_alive<1, 2>())
        .def("close", &Thing::close, nb::lock_self())
        .def("call", &Thing::call, nb::lock_self());
}
#else
#include <pybind11/critical_section.h>
#include <pybind11/pybind11.h>
namespace py = pybind11;

template <void (Thing::*method)()> void locked(py::handle self)
{
    py::scoped_critical_section section(self);
    (self.cast<Thing &>().*method)();
}

PYBIND11_MODULE(with_pybind11, module, py::mod_gil_not_used())
{
    py::class_<Thing>(module, "Thing", py::dynamic_attr())
        .def(py::init<>())
        .def(py::init<Thing *>(), py::keep_alive<1, 2>())
        .def("close", &locked<&Thing::close>)
        .def("call", &locked<&Thing::call>);
}
#endif
