/* The type of `tensor.shape`: a tuple that also equals, and adds to, a list, as Paddle's does.
 *
 * It is in C because shapes are compared on every hot path. A Shape never changes, so nothing
 * races here. */
#include "tensors.h"

#include <opcode.h>

static PyObject *new_shape(Py_ssize_t ndim)
{
    PyObject *shape = PyType_GenericAlloc(&Shape_Type, ndim);
#if PY_VERSION_HEX >= 0x030E0000
    if (shape)
        ((PyTupleObject *)shape)->ob_hash = -1; /* not computed yet */
#endif
    return shape;
}

/* Consumes a sequence. NULL passes through. */
static PyObject *as_shape(PyObject *sizes)
{
    if (sizes)
        Py_SETREF(sizes, PySequence_Tuple(sizes));
    PyObject *shape = sizes ? new_shape(PyTuple_GET_SIZE(sizes)) : NULL;
    for (Py_ssize_t i = 0; shape && i < PyTuple_GET_SIZE(sizes); i++)
        PyTuple_SET_ITEM(shape, i, Py_NewRef(PyTuple_GET_ITEM(sizes, i)));
    Py_XDECREF(sizes);
    return shape;
}

PyObject *public_shape_of(const pobj_geometry *geometry)
{
    if (layout_of(geometry))
        return as_shape(shape_of(geometry));
    PyObject *shape = new_shape(geometry->ndim);
    for (int i = 0; shape && i < geometry->ndim; i++) {
        PyObject *size = PyLong_FromLongLong(geometry->dims[i]);
        if (size)
            PyTuple_SET_ITEM(shape, i, size);
        else
            Py_CLEAR(shape);
    }
    return shape;
}

static PyObject *shape_compare(PyObject *self, PyObject *other, int how)
{
    PyObject *sizes = PyList_Check(other) ? PyList_AsTuple(other) : Py_NewRef(other);
    PyObject *result = sizes ? PyTuple_Type.tp_richcompare(self, sizes, how) : NULL;
    Py_XDECREF(sizes);
    return result;
}

static Py_hash_t shape_hash(PyObject *self) { return PyTuple_Type.tp_hash(self); }

/* Python offers `list += shape` to the shape before the list, by the same call as `list + shape`.
 * Only the instruction tells them apart, and a new list must not take the place of extending one.
 * -1 with an exception. */
static int is_plain_sum(void)
{
    PyFrameObject *frame = PyEval_GetFrame();
    int at = frame ? PyFrame_GetLasti(frame) : -1;
    if (at < 0)
        return false;
    PyCodeObject *code = PyFrame_GetCode(frame);
    PyObject *bytes = PyCode_GetCode(code);
    Py_DECREF(code);
    if (!bytes)
        return -1;
    const unsigned char *instruction = (const unsigned char *)PyBytes_AS_STRING(bytes) + at;
    bool plain = instruction[0] == BINARY_OP && instruction[1] == NB_ADD;
    Py_DECREF(bytes);
    return plain;
}

/* With a list on the left the sum is a list, and otherwise a Shape. */
static PyObject *shape_add(PyObject *left, PyObject *right)
{
    if (!(PyList_Check(left) || PyTuple_Check(left)) ||
        !(PyList_Check(right) || PyTuple_Check(right)))
        Py_RETURN_NOTIMPLEMENTED;
    int ours = PyList_Check(left) ? is_plain_sum() : true;
    if (ours <= 0)
        return ours < 0 ? NULL : Py_NewRef(Py_NotImplemented);
    PyObject *sum = PySequence_List(left);
    if (sum && PyList_Extend(sum, right) < 0)
        Py_CLEAR(sum);
    if (sum && !PyList_Check(left))
        Py_SETREF(sum, as_shape(Py_NewRef(sum)));
    return sum;
}

static PyObject *shape_item(PyObject *self, PyObject *index)
{
    PyObject *item = PyTuple_Type.tp_as_mapping->mp_subscript(self, index);
    return PySlice_Check(index) ? as_shape(item) : item;
}

/* As a plain tuple, so that no pickle names this class. */
static PyObject *shape_reduce(PyObject *self, PyObject *Py_UNUSED(ignored))
{
    return Py_BuildValue("O(N)", &PyTuple_Type, PyTuple_GetSlice(self, 0, PY_SSIZE_T_MAX));
}

PyTypeObject Shape_Type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "pyobjpreserve.tensor._native.Shape",
    .tp_doc = "The size of each axis: a tuple that also equals, and adds to, a list.",
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_richcompare = shape_compare,
    .tp_hash = shape_hash,
    .tp_as_number = &(PyNumberMethods){.nb_add = shape_add},
    .tp_as_mapping = &(PyMappingMethods){.mp_subscript = shape_item},
    .tp_methods = (PyMethodDef[]){{"__reduce__", shape_reduce, METH_NOARGS, NULL}, {0}},
};
