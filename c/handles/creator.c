/* Handles that only the thread that made them may use (threads="creator").
 *
 * Such a thread has a record, to which other threads leave frees (free.c). It runs them at its next
 * declared call. When it ends it also closes what it still has open, since no thread could use that
 * any more. The record outlives the thread for as long as one of its handles does. */
#include "freeing.h"

static void run_frees_of(creator *record, bool ends)
{
    pobj_lock_take(&record->lock);
    handle *first = atomic_exchange(&record->left, NULL);
    if (ends)
        atomic_store(&record->ended, true);
    pobj_lock_drop(&record->lock);
    run_left(first, false, NULL);
}

static bool is_mine(handle *each) { return each->creator == this_thread()->creator; }

void creator_release(creator *record)
{
    if (record && atomic_fetch_sub(&record->references, 1) == 1)
        free(record);
}

/* CPython clears the state of a thread that is lost on another one. */
static void end_thread(PyObject *capsule)
{
    creator *record = PyCapsule_GetPointer(capsule, NULL);
    thread *me = this_thread();
    if (record == me->creator && atomic_load(&record->references) > 1) {
        wrapper_list mine = {0};
        table_select(is_mine, &mine);
        for (size_t i = 0; i < mine.count; i++)
            close_quietly(as_handle(mine.items[i]), NULL);
        list_drop(&mine);
    }
    run_frees_of(record, true);
    if (record == me->creator)
        me->creator = NULL;
    creator_release(record);
}

creator *creator_new_reference(thread *me)
{
    if (!me->creator) {
        creator *record = pobj_alloc_zeroed(1, sizeof *record);
        PyObject *state = record ? PyThreadState_GetDict() : NULL;
        PyObject *capsule = state ? PyCapsule_New(record, NULL, NULL) : PyErr_NoMemory();
        if (capsule && PyDict_SetItemString(state, "pyobjpreserve.creator", capsule) == 0) {
            atomic_init(&record->references, 1);
            PyCapsule_SetDestructor(capsule, end_thread);
            me->creator = record;
        }
        Py_XDECREF(capsule);
        if (!me->creator) {
            free(record);
            return NULL;
        }
    }
    atomic_fetch_add(&me->creator->references, 1);
    return me->creator;
}

void creator_catch_up(thread *me)
{
    if (POBJ_UNLIKELY(me->creator) && !me->top && atomic_load(&me->creator->left))
        run_frees_of(me->creator, false);
}

int refuse_thread(handle *self, const char *role)
{
    PyErr_Format(PyExc_RuntimeError, "%s %s belongs to the thread that created it, which %s", role,
                 Py_TYPE(wrapper_of(self))->tp_name,
                 atomic_load(&self->creator->ended) ? "has ended" : "is another one");
    return -1;
}
