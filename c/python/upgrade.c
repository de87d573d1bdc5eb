/* Upgrading a weak reference to an object that only its wrapper owns.
 *
 * It goes through an ordinary weakref, because that is what the interpreter clears both at the last
 * decref and when the collector condemns the wrapper. A try-incref would see only the first. */
#include "runtime.h"

POBJ_APART void pobj_host_make_weakref(pobj_object *object)
{
    PyObject *pending = PyErr_GetRaisedException();
    PyObject *weakref = PyWeakref_NewRef(atomic_load(&object->wrapper), NULL);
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
