/* The descriptor of a number in a native struct.
 *
 * C may change several members in one step under the object's lock. So a number is converted
 * outside that lock, and copied under it. */
#include "runtime.h"

typedef struct {
    PyObject_HEAD
    const pobj_type *type;
    const pobj_slot *slot;
} Member;

typedef union {
    uint8_t u8;
    uint16_t u16;
    uint32_t u32;
    uint64_t u64;
    float f32;
    double f64;
} number;

PyObject *member_descriptor(const pobj_type *type, const pobj_slot *slot)
{
    Member *member = PyObject_New(Member, &Member_Type);
    if (member) {
        member->type = type;
        member->slot = slot;
        refcount_keep_forever((PyObject *)member); /* or every reader would write to its count */
    }
    return (PyObject *)member;
}

static bool is_signed(int dtype) { return dtype >= POBJ_INT8 && dtype <= POBJ_INT64; }

static PyObject *member_get(PyObject *self, PyObject *instance, PyObject *Py_UNUSED(cls))
{
    if (!instance)
        return Py_NewRef(self);
    const pobj_slot *slot = ((Member *)self)->slot;
    pobj_object *owner = native_typed(instance, ((Member *)self)->type, slot->name);
    if (!owner)
        return NULL;
    number value;
    size_t size = pobj_itemsize(slot->dtype);
    pobj_lock_take(&owner->lock);
    memcpy(&value, (char *)owner + slot->offset, size);
    pobj_lock_drop(&owner->lock);
    if (slot->dtype == POBJ_BOOL)
        return PyBool_FromLong(value.u8);
    if (slot->dtype >= POBJ_FLOAT32)
        return PyFloat_FromDouble(slot->dtype == POBJ_FLOAT32 ? value.f32 : value.f64);
    return is_signed(slot->dtype) ? PyLong_FromNativeBytes(&value, size, -1)
                                  : PyLong_FromUnsignedNativeBytes(&value, size, -1);
}

/* 0, or -1 with an exception. */
static int convert(PyObject *given, const pobj_slot *slot, number *value)
{
    if (slot->dtype == POBJ_BOOL) {
        value->u8 = given == Py_True;
        if (!PyBool_Check(given))
            PyErr_Format(PyExc_TypeError, "%s must be True or False, not %T", slot->name, given);
    } else if (slot->dtype >= POBJ_FLOAT32) {
        value->f64 = PyFloat_AsDouble(given);
        if (slot->dtype == POBJ_FLOAT32 && !PyErr_Occurred())
            PyFloat_Pack4(value->f64, (char *)&value->f32, PY_LITTLE_ENDIAN); /* checks the range */
    } else {
        int flags = Py_ASNATIVEBYTES_NATIVE_ENDIAN | Py_ASNATIVEBYTES_ALLOW_INDEX;
        if (!is_signed(slot->dtype))
            flags |= Py_ASNATIVEBYTES_UNSIGNED_BUFFER | Py_ASNATIVEBYTES_REJECT_NEGATIVE;
        Py_ssize_t size = (Py_ssize_t)pobj_itemsize(slot->dtype);
        if (PyLong_AsNativeBytes(given, value, size, flags) > size)
            PyErr_Format(PyExc_OverflowError, "the value does not fit in the %d bits of %s",
                         (int)size * 8, slot->name);
    }
    return PyErr_Occurred() ? -1 : 0;
}

static int member_set(PyObject *self, PyObject *instance, PyObject *given)
{
    const pobj_slot *slot = ((Member *)self)->slot;
    pobj_object *owner = native_typed(instance, ((Member *)self)->type, slot->name);
    if (!owner)
        return -1;
    if (slot->flags & POBJ_READONLY)
        return refuse_store(instance, slot->name);
    if (!given) {
        PyErr_Format(PyExc_AttributeError, "%T.%s cannot be deleted", instance, slot->name);
        return -1;
    }
    number value;
    if (convert(given, slot, &value) < 0)
        return -1;
    pobj_lock_take(&owner->lock);
    memcpy((char *)owner + slot->offset, &value, pobj_itemsize(slot->dtype));
    pobj_lock_drop(&owner->lock);
    return 0;
}

PyTypeObject Member_Type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "pyobjpreserve._runtime.Member",
    .tp_doc = "A number in a native struct, read and replaced atomically.",
    .tp_basicsize = sizeof(Member),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .tp_descr_get = member_get,
    .tp_descr_set = member_set,
};
