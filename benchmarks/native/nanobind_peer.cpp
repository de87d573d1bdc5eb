// The same object with nanobind's intrusive reference counting, set up as its manual says.
#include <nanobind/nanobind.h>

#include <nanobind/intrusive/counter.h>
#include <nanobind/intrusive/counter.inl>
#include <nanobind/intrusive/ref.h>

#include <vector>

namespace nb = nanobind;

struct Node : nb::intrusive_base {
    nb::ref<Node> child;
};

using handle = Node *;
#define RETAIN nb::inc_ref
#define RELEASE nb::dec_ref
#include "loops.h"

NB_MODULE(nanobind_peer, module)
{
    nb::intrusive_init(
        [](PyObject *object) noexcept {
            nb::gil_scoped_acquire attached;
            Py_INCREF(object);
        },
        [](PyObject *object) noexcept {
            nb::gil_scoped_acquire attached;
            Py_DECREF(object);
        });
    auto preserve = [](Node *node, PyObject *wrapper) noexcept { node->set_self_py(wrapper); };
    nb::class_<Node>(module, "Node", nb::intrusive_ptr<Node>(preserve))
        .def(nb::init<>())
        .def_rw("child", &Node::child, nb::arg().none());
    module.def("retain_release", &time_retain_release);
    module.def("foreign_release", [](nb::list list) {
        std::vector<Node *> objects;
        for (nb::handle item : list)
            nb::inc_ref(objects.emplace_back(nb::cast<Node *>(item)));
        list.clear();
        return time_foreign_release(objects.data(), objects.size());
    });
}
