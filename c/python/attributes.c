/* What `class Job(Object, native="...")` needs: a descriptor for each field, member and method that
 * the native type declares, and then the tie.
 *
 * A type's description never changes, and the class is not yet in use, so nothing races here. */
#include "runtime.h"

static pobj_type *find_type(const char *name)
{
    const pobj_type *type = pobj_type_find(name);
    if (!type)
        PyErr_Format(
            PyExc_LookupError,
            "no native type is named \"%s\": call pobj_type_declare() or pobj_type_define() first",
            name);
    return (pobj_type *)type;
}

/* Consumes the descriptor. */
static int add_attribute(PyObject *attributes, const char *name, PyObject *descriptor)
{
    int status = descriptor ? PyDict_SetItemString(attributes, name, descriptor) : -1;
    Py_XDECREF(descriptor);
    return status;
}

static PyObject *method_descriptor(PyTypeObject *cls, PyMethodDef *method)
{
    if (method->ml_flags & METH_CLASS)
        return PyDescr_NewClassMethod(cls, method);
    if (!(method->ml_flags & METH_STATIC))
        return PyDescr_NewMethod(cls, method);
    PyObject *function = PyCFunction_New(method, NULL);
    PyObject *descriptor = function ? PyStaticMethod_New(function) : NULL;
    Py_XDECREF(function);
    return descriptor;
}

static int add_attributes(PyObject *attributes, PyTypeObject *cls, const pobj_type *type,
                          const pobj_slot *slot)
{
    int status = 0;
    if (slot->kind == POBJ_SLOT_EDGE && !(slot->flags & POBJ_HIDDEN))
        status = add_attribute(attributes, slot->name, declared_field_descriptor(type, slot));
    if (slot->kind == POBJ_SLOT_MEMBER)
        status = add_attribute(attributes, slot->name, member_descriptor(type, slot));
    if (slot->kind == POBJ_SLOT_METHODS)
        for (PyMethodDef *each = (PyMethodDef *)slot->data; !status && each->ml_name; each++)
            status = add_attribute(attributes, each->ml_name, method_descriptor(cls, each));
    if (slot->kind == POBJ_SLOT_GETSETS)
        for (PyGetSetDef *each = (PyGetSetDef *)slot->data; !status && each->name; each++)
            status = add_attribute(attributes, each->name, PyDescr_NewGetSet(cls, each));
    return status;
}

static pobj_type *parse_class_and_type(PyObject *args, PyTypeObject **cls)
{
    const char *name;
    if (!PyArg_ParseTuple(args, "O!s", &PyType_Type, cls, &name))
        return NULL;
    if (!PyType_IsSubtype(*cls, &Wrapper_Type))
        return (pobj_type *)PyErr_Format(PyExc_TypeError, "%N is not a subclass of Object", *cls);
    return find_type(name);
}

static PyObject *describe_type(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *name;
    pobj_type *type = PyArg_ParseTuple(args, "s", &name) ? find_type(name) : NULL;
    if (!type)
        return NULL;
    PyObject *cls = atomic_load(&type->host_class);
    return Py_BuildValue("Oz", cls ? cls : Py_None, type->base ? type->base->name : NULL);
}

static PyObject *make_attributes(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyTypeObject *cls;
    pobj_type *type = parse_class_and_type(args, &cls);
    PyObject *attributes = type ? PyDict_New() : NULL;
    for (size_t i = 0; attributes && i < type->slot_count; i++)
        if (add_attributes(attributes, cls, type, &type->slots[i]) < 0)
            Py_CLEAR(attributes);
    return attributes;
}

static PyObject *tie_class(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyTypeObject *cls;
    pobj_type *type = parse_class_and_type(args, &cls);
    if (!type || tie(cls, type) < 0)
        return NULL;
    Py_RETURN_NONE;
}

PyMethodDef class_functions[] = {
    {"describe_type", describe_type, METH_VARARGS, NULL},
    {"make_attributes", make_attributes, METH_VARARGS, NULL},
    {"tie_class", tie_class, METH_VARARGS, NULL},
    {0},
};
