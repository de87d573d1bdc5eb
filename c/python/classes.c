/* The tie between a native type and its Python class, in both directions.
 *
 * The type points at the class that objects born in C wrap as. The class, and so each subclass,
 * has a __native__ attribute that says which type it creates. */
#include "runtime.h"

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
    pobj_type_enlist(&pobj_plain_type);
    pobj_type_enlist(&pobj_list_type);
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

PyTypeObject *class_of_native_type(const pobj_type *type)
{
    PyTypeObject *cls = atomic_load(&type->host_class);
    if (cls)
        return cls;
    if (type->spec.module) {
        PyObject *module = PyImport_ImportModule(type->spec.module);
        if (!module)
            return NULL;
        Py_DECREF(module);
    }
    cls = atomic_load(type->spec.module ? &type->host_class : &pobj_plain_type.host_class);
    if (!cls)
        PyErr_Format(PyExc_TypeError, "module %s must define a class with native=\"%s\"",
                     type->spec.module ? type->spec.module : "pyobjpreserve", type->spec.name);
    return cls;
}

static pobj_type *find_type(const char *name)
{
    const pobj_type *type = pobj_type_find(name);
    if (!type)
        PyErr_Format(PyExc_LookupError,
                     "no native type is named \"%s\": call pobj_type_declare() first", name);
    return (pobj_type *)type;
}

static PyObject *describe_type(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *name;
    pobj_type *type = PyArg_ParseTuple(args, "s", &name) ? find_type(name) : NULL;
    PyObject *fields = type ? PyDict_New() : NULL;
    if (!fields)
        return NULL;
    for (size_t i = 0; i < type->field_count && !type->private_fields; i++) {
        PyObject *descriptor = declared_field_descriptor(type, i);
        if (!descriptor || PyDict_SetItemString(fields, type->spec.fields[i].name, descriptor) < 0) {
            Py_XDECREF(descriptor);
            Py_DECREF(fields);
            return NULL;
        }
        Py_DECREF(descriptor);
    }
    PyObject *cls = atomic_load(&type->host_class);
    return Py_BuildValue("ON", cls ? cls : Py_None, fields);
}

static PyObject *tie_class(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyTypeObject *cls;
    const char *name;
    if (!PyArg_ParseTuple(args, "O!s", &PyType_Type, &cls, &name))
        return NULL;
    if (!PyType_IsSubtype(cls, &Wrapper_Type))
        return PyErr_Format(PyExc_TypeError, "%N is not a subclass of Object", cls);
    pobj_type *type = find_type(name);
    NativeType *handle = type ? PyObject_New(NativeType, &NativeType_Type) : NULL;
    if (!handle)
        return NULL;
    handle->type = type;
    refcount_keep_forever((PyObject *)handle);
    if (PyObject_SetAttr((PyObject *)cls, native_attribute, (PyObject *)handle) < 0)
        return NULL;
    /* Never released, nor is the class it replaces: threads use it without a reference. */
    atomic_store(&type->host_class, Py_NewRef(cls));
    Py_RETURN_NONE;
}

PyMethodDef class_functions[] = {
    {"describe_type", describe_type, METH_VARARGS, NULL},
    {"tie_class", tie_class, METH_VARARGS, NULL},
    {0},
};
