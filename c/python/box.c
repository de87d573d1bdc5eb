/* Boxes: native objects that hold a Python object.
 *
 * A box is born with its wrapper, and the wrapper holds the value. So the pin keeps it, a release
 * on a detached thread is deferred, and the collector sees it, all as for any other object.
 *
 * The collector may clear the value while another thread reads it, so it is under the object's
 * lock. */
#include "runtime.h"

typedef struct {
    Wrapper wrapper;
    PyObject *value; /* under the object's lock; NULL once the collector has cleared it */
} Box;

static pobj_type box_type = {
    .name = "pyobjpreserve.Box",
    .size = sizeof(pobj_object),
    .options = POBJ_FINAL,
};

pobj_object *pobj_box_new(PyObject *value)
{
    POBJ_ASSERT_ATTACHED();
    if (!value)
        return (pobj_object *)PyErr_Format(PyExc_TypeError, "a box needs a value, not NULL");
    pobj_object *object = pobj_allocate(&box_type, 0);
    PyObject *wrapper = object ? wrap_newborn_as(&Box_Type, object) : PyErr_NoMemory();
    if (!wrapper)
        return NULL;
    ((Box *)wrapper)->value = Py_NewRef(value);
    pobj_retain(object);
    Py_DECREF(wrapper);
    return object;
}

PyObject *pobj_box_get(pobj_object *object)
{
    POBJ_ASSERT_ATTACHED();
    if (pobj_type_of(object) != &box_type)
        return PyErr_Format(PyExc_TypeError, "pobj_box_get() needs a box, not %s",
                            object ? object->type->name : "NULL");
    pobj_lock_take(&object->lock);
    PyObject *value = Py_XNewRef(((Box *)atomic_load(&object->wrapper))->value);
    pobj_lock_drop(&object->lock);
    if (!value)
        PyErr_SetString(PyExc_ReferenceError, "the collector has freed what this box held");
    return value;
}

PyObject *unbox(PyObject *wrapper)
{
    if (wrapper && Py_IS_TYPE(wrapper, &Box_Type))
        Py_SETREF(wrapper, pobj_box_get(native_of(wrapper)));
    return wrapper;
}

static int box_traverse(PyObject *self, visitproc visit, void *arg)
{
    Py_VISIT(((Box *)self)->value);
    return wrapper_traverse(self, visit, arg);
}

static int box_clear(PyObject *self)
{
    pobj_lock_take(&native_of(self)->lock);
    PyObject *value = ((Box *)self)->value;
    ((Box *)self)->value = NULL;
    pobj_lock_drop(&native_of(self)->lock);
    Py_XDECREF(value);
    return wrapper_clear(self);
}

static void box_dealloc(PyObject *self)
{
    PyObject_GC_UnTrack(self);
    wrapper_clear(self);
    wrapper_free(self, ((Box *)self)->value);
}

PyTypeObject Box_Type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "pyobjpreserve._runtime.Box",
    .tp_base = &Wrapper_Type,
    .tp_basicsize = sizeof(Box),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .tp_traverse = box_traverse,
    .tp_clear = box_clear,
    .tp_dealloc = box_dealloc,
};
