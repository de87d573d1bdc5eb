// A module on pyobjpreserve.hpp. A capsule stands for a C++ object that holds references.
#include <Python.h>
#include <pthread.h>
#include <pyobjpreserve.hpp>

#define CHECK(condition)                                                                           \
    if (!(condition))                                                                              \
    return PyErr_Format(PyExc_AssertionError, "line %d: %s", __LINE__, #condition)

namespace {

struct Cell {
    pobj_object head;
    pobj_field next;
    int value;
};

const pobj_type *cell_type;

// Runs work on a thread that Python has never seen. The caller stays attached meanwhile, so on a
// build with the GIL this would hang if the work needed the interpreter.
template <class Work> void on_foreign_thread(Work work)
{
    pthread_t thread;
    auto run = [](void *arg) -> void * { return (*static_cast<Work *>(arg))(), nullptr; };
    if (pthread_create(&thread, nullptr, run, &work) != 0 || pthread_join(thread, nullptr) != 0)
        abort();
}

template <class T> PyObject *box(T *value)
{
    return PyCapsule_New(value, nullptr, [](PyObject *capsule) {
        auto held = static_cast<T *>(PyCapsule_GetPointer(capsule, nullptr));
        on_foreign_thread([&] { delete held; });
    });
}

template <class T> T &unbox(PyObject *capsule)
{
    return *static_cast<T *>(PyCapsule_GetPointer(capsule, nullptr));
}

PyObject *check_pointers(PyObject *, PyObject *)
{
    auto first = pobj::ptr<Cell>::steal(pobj_new(cell_type));
    pobj_object *raw = first.object();
    auto strong = [&] { return uint32_t(pobj_word(raw)); };
    first->value = 5;
    pobj::weak_ptr<Cell> weak = first, weak_copy = weak, weak_moved = std::move(weak_copy);
    CHECK(strong() == 1 && pobj_word(raw) >> 32 == 3 && !weak_copy.lock());
    {
        auto copy = first, moved = std::move(copy), &alias = moved;
        CHECK(strong() == 2 && !copy && moved == first && copy != first && copy == nullptr);
        moved = alias;
        moved = std::move(alias);
        copy = pobj::ptr<Cell>::borrow(raw);
        CHECK(strong() == 3 && (*moved).value == 5 && weak.lock() == first);
        pobj_release(copy.detach());
        CHECK(strong() == 2 && !copy);
    }
    CHECK(strong() == 1);
    first.reset();
    weak_moved.reset();
    CHECK(!weak.lock() && pobj_word(raw) == uint64_t(1) << 32);
    Py_RETURN_TRUE;
}

PyObject *hold(PyObject *, PyObject *wrapper)
{
    auto object = pobj::ptr<>::steal(pobj_unwrap(wrapper));
    return object ? box(new pobj::ptr<>(std::move(object))) : nullptr;
}

PyObject *hold_new_cell(PyObject *, PyObject *)
{
    auto cell = new pobj::ptr<>;
    on_foreign_thread([&] { *cell = pobj::ptr<>::steal(pobj_new(cell_type)); });
    return box(cell);
}

PyObject *get(PyObject *, PyObject *held) { return pobj_wrap(unbox<pobj::ptr<>>(held).object()); }
PyObject *wrap_null(PyObject *, PyObject *) { return pobj_wrap(nullptr); }

struct View : pobj_tensor_view {
    ~View() { pobj_release(storage); }
};

// The view, or the status.
PyObject *read_tensor(PyObject *, PyObject *wrapper)
{
    auto tensor = pobj::ptr<>::steal(pobj_unwrap(wrapper));
    if (!tensor)
        return nullptr;
    auto view = new View;
    int status;
    on_foreign_thread([&] { status = pobj_tensor_read(tensor.object(), view); });
    if (status == POBJ_OK)
        return box(view);
    delete view;
    return PyLong_FromLong(status);
}

// Of a matrix: (dtype, readonly, rows, columns, the bytes of the elements in C order).
PyObject *describe_view(PyObject *, PyObject *args)
{
    PyObject *held;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "On", &held, &size))
        return nullptr;
    View &view = unbox<View>(held);
    CHECK(view.ndim == 2);
    long long rows = view.shape[0], columns = view.shape[1];
    PyObject *bytes = PyBytes_FromStringAndSize(nullptr, rows * columns * size);
    for (long long i = 0; bytes && i < rows * columns; i++) {
        int64_t offset = i / columns * view.strides[0] + i % columns * view.strides[1];
        memcpy(PyBytes_AS_STRING(bytes) + i * size, static_cast<char *>(view.data) + offset, size);
    }
    return Py_BuildValue("iiLLN", view.dtype, view.readonly, rows, columns, bytes);
}

// [[0, 2, 4], [1, 3, 5]] over a buffer of ours. The deleter adds one to the bytearray's first byte.
PyObject *make_tensor(PyObject *, PyObject *deletions)
{
    pobj::ptr<> tensor;
    char *counter = PyByteArray_AsString(deletions);
    on_foreign_thread([&] {
        auto deleter = [](void *data, void *count) {
            delete[] static_cast<double *>(data);
            ++*static_cast<char *>(count);
        };
        auto storage = pobj::ptr<>::steal(pobj_storage_new(new double[6]{0, 1, 2, 3, 4, 5},
                                                           6 * sizeof(double), deleter, counter));
        const int64_t shape[] = {2, 3}, strides[] = {8, 16};
        tensor = pobj::ptr<>::steal(
            pobj_tensor_new(storage.object(), POBJ_FLOAT64, 2, shape, strides, 0));
    });
    return pobj_wrap(tensor.object());
}

int exec_module(PyObject *)
{
    static const pobj_field_spec fields[] = {POBJ_FIELD(Cell, next), POBJ_FIELDS_END};
    pobj_type_spec spec{};
    spec.name = "cpp_module.Cell";
    spec.size = sizeof(Cell);
    spec.fields = fields;
    if (pobj_import() < 0)
        return -1;
    cell_type = pobj_type_declare(&spec);
    return 0;
}

PyMethodDef functions[] = {
    {"check_pointers", check_pointers, METH_NOARGS, nullptr},
    {"hold", hold, METH_O, nullptr},
    {"hold_new_cell", hold_new_cell, METH_NOARGS, nullptr},
    {"get", get, METH_O, nullptr},
    {"wrap_null", wrap_null, METH_NOARGS, nullptr},
    {"read_tensor", read_tensor, METH_O, nullptr},
    {"describe_view", describe_view, METH_VARARGS, nullptr},
    {"make_tensor", make_tensor, METH_O, nullptr},
    {},
};

PyModuleDef_Slot slots[] = {
    {Py_mod_exec, reinterpret_cast<void *>(exec_module)}, {Py_mod_gil, Py_MOD_GIL_NOT_USED}, {}};
PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "cpp_module", nullptr, 0, functions, slots, nullptr, nullptr, nullptr};

} // namespace

PyMODINIT_FUNC PyInit_cpp_module() { return PyModuleDef_Init(&definition); }
