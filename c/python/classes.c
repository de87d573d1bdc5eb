/* The tie between a native type and its Python class, in both directions.
 *
 * The type points at the class that objects born in C wrap as. The class, and so each subclass,
 * has a __native__ attribute that says which type it creates.
 *
 * Any thread may read a tie while another replaces it, so no class that was ever tied is released.
 */
#include "wrappers.h"

typedef struct {
    PyObject_HEAD
    const pobj_type *type;
} NativeType;

PyTypeObject NativeType_Type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "pyobjpreserve._runtime.NativeType",
    .tp_basicsize = sizeof(NativeType),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
};

static PyObject *native_attribute;

int classes_setup(void)
{
    native_attribute = PyUnicode_InternFromString("__native__");
    return native_attribute ? 0 : -1;
}

const pobj_type *native_type_of_class(PyTypeObject *cls)
{
    PyObject *handle = _PyType_LookupRef(cls, native_attribute);
    const pobj_type *type = handle && Py_IS_TYPE(handle, &NativeType_Type)
                                ? ((NativeType *)handle)->type
                                : &pobj_plain_type;
    Py_XDECREF(handle);
    return type;
}

static POBJ_COLD PyTypeObject *find_class(const pobj_type *type)
{
    if (!type->module && type != &pobj_plain_type)
        return class_of_native_type(type->base ? type->base : &pobj_plain_type);
    const char *name = type->module ? type->module : "pyobjpreserve";
    PyObject *module = PyImport_ImportModule(name);
    if (!module)
        return NULL;
    Py_DECREF(module);
    PyTypeObject *cls = atomic_load(&type->host_class);
    if (!cls)
        PyErr_Format(PyExc_TypeError, "module %s must define a class with native=\"%s\"", name,
                     type->name);
    return cls;
}

PyTypeObject *class_of_native_type(const pobj_type *type)
{
    PyTypeObject *cls = atomic_load(&type->host_class);
    return cls ? cls : find_class(type);
}

int tie(PyTypeObject *cls, pobj_type *type)
{
    NativeType *handle = PyObject_New(NativeType, &NativeType_Type);
    if (!handle)
        return -1;
    handle->type = type;
    refcount_keep_forever((PyObject *)handle);
    if (PyObject_SetAttr((PyObject *)cls, native_attribute, (PyObject *)handle) < 0)
        return -1;
    /* Never released, nor is the class it replaces: threads use it without a reference. */
    atomic_store(&type->host_class, Py_NewRef(cls));
    return 0;
}
