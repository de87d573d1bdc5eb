/* Upgrading a weak reference to an object that only its wrapper owns.
 *
 * It goes through an ordinary weakref, because that is what the interpreter clears both at the last
 * decref and when the collector condemns the wrapper. A try-incref would see only the first.
 *
 * From 3.15, only a weakref with a callback is cleared that early. One without outlasts the
 * finalizers, and stays for good if they revive its object. So there the callback holds such a
 * weakref, and at the end of the collection it tells which objects need a new one.
 *
 * Any thread may upgrade while the wrapper dies, so the object's weakref is read under its lock.
 * The list of doubts belongs to the collecting thread. */
#include "collector.h"

static _Atomic bool collecting;
static PyObject *doubted; /* list: plain weakrefs to what this collection has condemned */

static PyObject *note_doubt(PyObject *plain, PyObject *Py_UNUSED(cleared))
{
    if (atomic_load(&collecting) && !refcount_weakref_is_dead(plain) &&
        PyList_Append(doubted, plain) < 0)
        return NULL;
    Py_RETURN_NONE;
}

PyObject *verdict_weakref(PyObject *face)
{
    static PyMethodDef definition = {"note_doubt", note_doubt, METH_O, NULL};
    PyObject *plain = PyWeakref_NewRef(face, NULL);
    if (!plain || !REVIVED_GARBAGE_KEEPS_WEAKREFS)
        return plain;
    PyObject *callback = PyCFunction_New(&definition, plain);
    PyObject *weakref = callback ? PyWeakref_NewRef(face, callback) : NULL;
    Py_XDECREF(callback);
    Py_DECREF(plain);
    return weakref;
}

static void renew(PyObject *wrapper)
{
    pobj_object *object = native_of(wrapper);
    PyObject *weakref = verdict_weakref(wrapper);
    if (!weakref)
        return;
    pobj_lock_take(&object->lock);
    weakref = atomic_exchange(&object->weakref, weakref);
    atomic_fetch_and(&object->flags, ~(uint32_t)POBJ_CONDEMNED);
    pobj_lock_drop(&object->lock);
    Py_XDECREF(weakref);
}

void verdicts_open(void) { atomic_store(&collecting, true); }

void verdicts_close(void)
{
    atomic_store(&collecting, false);
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(doubted); i++) {
        PyObject *plain = PyList_GetItemRef(doubted, i), *face = NULL;
        if (plain && PyWeakref_GetRef(plain, &face) > 0 && has_native(face))
            renew(face);
        PyErr_Clear(); /* out of memory: its upgrades go on failing */
        Py_XDECREF(face);
        Py_XDECREF(plain);
    }
    PyList_Clear(doubted);
}

int verdicts_setup(void) { return (doubted = PyList_New(0)) ? 0 : -1; }

bool weakref_has_died(pobj_object *object)
{
    pobj_lock_take(&object->lock);
    bool dead = refcount_weakref_is_dead(atomic_load(&object->weakref));
    pobj_lock_drop(&object->lock);
    return dead;
}

POBJ_APART void pobj_host_make_weakref(pobj_object *object)
{
    POBJ_ASSERT_ATTACHED();
    if (refcount_weakref_would_dangle(atomic_load(&object->wrapper)))
        return;
    PyObject *pending = PyErr_GetRaisedException();
    PyObject *weakref = verdict_weakref(atomic_load(&object->wrapper));
    void *none = NULL;
    if (weakref && !atomic_compare_exchange_strong(&object->weakref, &none, weakref))
        Py_DECREF(weakref);
    PyErr_SetRaisedException(pending); /* with no weakref, upgrades give nothing */
}

bool pobj_host_revive(pobj_object *object)
{
    attachment ticket;
    if (!attach(&ticket))
        return false;
    pobj_lock_take(&object->lock); /* pobj_disown takes the weakref away under it */
    PyObject *weakref = Py_XNewRef(atomic_load(&object->weakref)), *wrapper = NULL;
    pobj_lock_drop(&object->lock);
    bool alive = weakref && PyWeakref_GetRef(weakref, &wrapper) > 0;
    if (alive)
        pobj_retain(object);
    Py_XDECREF(wrapper);
    Py_XDECREF(weakref);
    detach(&ticket);
    return alive;
}
