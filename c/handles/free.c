/* Deciding that a handle's time has come, and calling its `free` exactly once (G13).
 *
 * A handle is freed once it is closed, has no use, and no other handle must go first (holders.c).
 * Whoever takes away one of those obstacles calls settle() afterwards. Any threads may do so at
 * once, and the one that sets HANDLE_DUE has the free. It runs it, or leaves it to the thread that
 * has the tree's lock or that made the handle. Nothing here waits.
 *
 * The caller always holds the wrapper, so `free` finds the handle whole. What a free lets go on is
 * worked through in a loop, so a chain of any length needs little stack. */
#include "freeing.h"

bool begin_use(handle *self)
{
    uint64_t state = atomic_load(&self->state);
    while ((state & (HANDLE_READY | HANDLE_CLOSED)) == HANDLE_READY)
        if (atomic_compare_exchange_weak(&self->state, &state, state + HANDLE_USE))
            return true;
    return false;
}

bool begin_late_use(handle *self)
{
    uint64_t state = atomic_load(&self->state);
    while (!(state & (HANDLE_DUE | HANDLE_CONSUMED | HANDLE_UNREACHED)))
        if (atomic_compare_exchange_weak(&self->state, &state, state + HANDLE_USE))
            return true;
    return false;
}

void end_use(handle *self, closing *how)
{
    if (POBJ_UNLIKELY(give_up_use(self)))
        settle(self, how);
}

/* ---- Calling it ---- */

POBJ_COLD void report_error(closing *how, PyObject *error, PyObject *culprit)
{
    thread *me = this_thread();
    PyObject *pending = shelter_begin(me);
    if (postpone_interrupt(error)) {
        /* It is raised once the frees are done. */
    } else if (how && (how->errors || (how->errors = PyList_New(0))) &&
               PyList_Append(how->errors, error) == 0) {
        Py_DECREF(error);
    } else {
        shelter_from_signals();
        PyErr_SetRaisedException(error);
        PyErr_FormatUnraisable("Exception ignored while freeing a %T", culprit);
    }
    shelter_end(me, pending);
}

/* `subject` is the handle, or the pointer if that has none. */
static void call_free(PyObject *kind, PyObject *pointer, PyObject *subject, thread *me,
                      closing *how)
{
    PyObject *pending = shelter_begin(me);
    if (kind_item(kind, KIND_FREE_IS_FOREIGN) != Py_True)
        shelter_from_signals();
    PyObject *result = kind_item(kind, KIND_FREE_IS_DECLARED) == Py_True
                           ? PyObject_CallOneArg(kind_item(kind, KIND_FREE), subject)
                           : call_with_pointer(kind, KIND_FREE, pointer);
    if (!result)
        report_error(how, PyErr_GetRaisedException(), subject);
    Py_XDECREF(result);
    shelter_end(me, pending);
}

void free_loose(PyObject *kind, PyObject *pointer)
{
    if (kind_item(kind, KIND_FREE) != Py_None)
        call_free(kind, pointer, pointer, this_thread(), NULL);
}

/* A child of fork() leaves its parent's pointers alone, unless it is told to close them. */
static bool needs_call(handle *self)
{
    return has_free(self) && (!is_inherited(self) ||
                              atomic_load(&self->closed_epoch) == atomic_load(&pobj_fork_epoch));
}

/* The pointer is gone. Adds the handles that may have waited for that, apart from the owner. */
static void finish(handle *self, wrapper_list *next)
{
    table_remove(self);
    atomic_fetch_or(&self->state, HANDLE_FREED);
    pobj_lock_take(&self->head.lock);
    PyObject *watch = self->watch;
    handle *owner = (handle *)pobj_target(self->owner);
    self->watch = NULL;
    bool is_garbage = refcount_weakref_is_dead(watch);
    if (is_garbage && atomic_load(&collecting_thread) == this_thread()->id)
        unfreed_garbage--;
    /* An edge that left garbage would keep its target for another collection. */
    pobj_field kept = is_garbage || !pobj_target(self->kept)
                          ? pobj_edge_of(NULL)
                          : pobj_edge_swap(&self->kept, pobj_edge_of(NULL));
    pobj_lock_drop(&self->head.lock);
    if (owner) {
        pobj_lock_take(&owner->head.lock);
        leave_siblings(self);
        pobj_lock_drop(&owner->head.lock);
        atomic_fetch_sub(&owner->owned_count, 1);
    }
    if (POBJ_UNLIKELY(atomic_load(&handles_held_off))) {
        find_waiting(&self->head, next);
        if (pobj_target(kept))
            find_waiting(pobj_target(kept), next);
    }
    Py_XDECREF(watch);
    pobj_edge_drop(kept);
}

/* ---- Deciding ---- */

static POBJ_COLD void untangle(handle *self, wrapper_list *next)
{
    thread *me = this_thread();
    PyObject *pending = shelter_begin(me);
    shelter_from_signals();
    PyObject *members = PyObject_CallOneArg(helpers.untangle, wrapper_of(self));
    for (Py_ssize_t i = 0; members && i < PyList_GET_SIZE(members); i++)
        list_add(next, PyList_GET_ITEM(members, i));
    if (!members)
        report_error(NULL, PyErr_GetRaisedException(), wrapper_of(self));
    Py_XDECREF(members);
    shelter_end(me, pending);
}

/* Adds it to `tangled` if it waits for a handle that may be waiting too. */
static bool claim(handle *self, wrapper_list *tangled)
{
    bool by_idle;
    if (!is_idle(atomic_load(&self->state)))
        return false;
    if (is_held_off(self, &by_idle)) {
        if (by_idle && !(tangled->count && tangled->items[tangled->count - 1] == wrapper_of(self)))
            list_add(tangled, wrapper_of(self));
        return false;
    }
    uint64_t state = atomic_load(&self->state);
    do
        if (!is_idle(state))
            return false;
    while (!atomic_compare_exchange_weak(&self->state, &state, state | HANDLE_DUE));
    if (state & HANDLE_HELD_OFF)
        atomic_fetch_sub(&handles_held_off, 1);
    return true;
}

static bool is_left_to_creator(handle *self, thread *me)
{
    creator *record = self->creator;
    if (!record || record == me->creator)
        return false;
    pobj_lock_take(&record->lock);
    bool is_left = !atomic_load(&record->ended);
    if (is_left) {
        Py_INCREF(wrapper_of(self));
        self->next_left = atomic_load(&record->left);
        atomic_store(&record->left, self);
    }
    pobj_lock_drop(&record->lock);
    return is_left;
}

/* False if it has been left to another thread, or to the end of this one's hold. */
static bool carry_out(handle *self, bool locked, wrapper_list *next, closing *how)
{
    if (!needs_call(self)) {
        finish(self, next);
        return true;
    }
    thread *me = this_thread();
    if (is_left_to_creator(self, me))
        return false;
    bool takes_hold = self->tree && !locked;
    if (takes_hold && !tree_ask_to_free(self, me, how))
        return false;
    frame inside = {.outer = me->top, .tree = takes_hold ? self->tree : NULL};
    me->top = &inside;
    /* Release: the allocator orders it before any reuse of the address, which table.c asks about.
     */
    atomic_store_explicit(&self->freed_by, me->id, memory_order_release);
    closing *asker = atomic_load(&self->closed_epoch) ? how : NULL; /* of this very free */
    call_free(self->kind, self->pointer, wrapper_of(self), me, asker);
    finish(self, next); /* which can run finalizers, and they may lock the tree too */
    me->top = inside.outer;
    if (takes_hold) /* before any other code runs, since no frame lists the hold now */
        unlock_tree(self->tree, me, how);
    if (inside.error)
        report_error(asker, inside.error, wrapper_of(self));
    return true;
}

static void settle_chain(handle *self, wrapper_list *next, wrapper_list *tangled, closing *how)
{
    while (self && claim(self, tangled) && carry_out(self, false, next, how))
        self = owner_of(self);
}

/* The search for a ring costs as much as all that it passes, so it waits until nothing else can be
 * freed. Otherwise an owner would search after each of its children. */
static POBJ_APART void settle_all(handle *first, wrapper_list *next, closing *how)
{
    wrapper_list tangled = {0};
    settle_chain(first, next, &tangled, how);
    while (next->count || tangled.count) {
        bool is_next = next->count;
        PyObject *wrapper = is_next ? next->items[--next->count] : tangled.items[--tangled.count];
        if (is_next)
            settle_chain(as_handle(wrapper), next, &tangled, how);
        else if (may_be_on_ring(as_handle(wrapper)))
            untangle(as_handle(wrapper), next);
        Py_DECREF(wrapper);
    }
    list_drop(next);
    list_drop(&tangled);
}

POBJ_APART void settle(handle *self, closing *how) { settle_all(self, &(wrapper_list){0}, how); }

/* No other thread can reach it, so it has no use but for being open, and nothing holds it off.
 * Returns what clear_weakrefs() does, since they would give the revived wrapper. */
static PyObject *claim_dropped(handle *self)
{
    uint64_t state = atomic_load(&self->state);
    POBJ_ASSERT(!(state & HANDLE_DUE) && state / HANDLE_USE == !(state & HANDLE_CLOSED));
    /* The lock keeps a find() that has seen it open from getting the revived wrapper. */
    pobj_lock_take(&self->head.lock);
    PyObject *watch = NULL; /* which must not be cleared, since that means garbage */
    if (!refcount_weakref_is_dead(self->watch)) {
        watch = self->watch;
        self->watch = NULL;
    }
    atomic_store_explicit(&self->state, state % HANDLE_USE | HANDLE_CLOSED | HANDLE_DUE,
                          memory_order_release);
    pobj_lock_drop(&self->head.lock);
    if (state & HANDLE_HELD_OFF)
        atomic_fetch_sub(&handles_held_off, 1);
    Py_XDECREF(watch);
    return clear_weakrefs(wrapper_of(self), watch);
}

POBJ_HOT void free_dropped(handle *self)
{
    POBJ_PAUSE("handle: dropped");
    PyObject *cleared = claim_dropped(self);
    /* No call can get past a closed handle to a lock that is its alone. */
    bool is_alone = self->tree == self && !self->joined && !atomic_load(&self->joiners);
    PyObject_GC_Track(Py_NewRef(wrapper_of(self)));
    wrapper_list next = {0};
    if (carry_out(self, is_alone, &next, NULL) && (self->top != self || next.count))
        settle_all(owner_of(self), &next, NULL);
    /* Even if the free was left to another thread, which would run them with the tree locked. */
    if (cleared)
        run_weakref_callbacks(cleared);
}

void settle_consumed(handle *self)
{
    wrapper_list next = {0};
    finish(self, &next);
    settle_all(owner_of(self), &next, NULL);
}

POBJ_APART void run_left(handle *first, bool locked, closing *how)
{
    for (handle *self = first; self; self = first) {
        PyObject *wrapper = wrapper_of(self);
        wrapper_list next = {0};
        first = self->next_left;
        if (carry_out(self, locked, &next, how))
            settle_all(owner_of(self), &next, how);
        Py_DECREF(wrapper);
    }
}

void unlock_tree(handle *tree, thread *me, closing *how)
{
    for (handle *left; POBJ_UNLIKELY(left = tree_unlock(tree, me));)
        run_left(left, true, how);
}

void settle_released(pobj_object *object)
{
    wrapper_list next = {0};
    bool is_container = object->type->options & POBJ_CONTAINER;
    if (!atomic_load(&handles_held_off))
        return;
    if (is_container)
        find_waiting(object, &next);
    settle_all(is_container ? NULL : (handle *)object, &next, NULL);
}
