/* The life of a handle: its uses, closing it, and freeing its pointer.
 *
 * Whoever has a use also holds the handle: a borrow through the wrapper, and an owned handle
 * through its owner edge, which the collector never cuts. So when a handle is destroyed, being open
 * is the only use that can be left, and G11 puts the calls of `free` in order. */
#include "handle.h"

static handle *owner_of(handle *self) { return (handle *)pobj_target(self->owner); }

void call_free(PyObject *kind, PyObject *pointer)
{
    PyObject *function = PyTuple_GET_ITEM(kind, KIND_FREE);
    if (function == Py_None)
        return;
    PyObject *pending = PyErr_GetRaisedException(),
             *result = PyObject_CallOneArg(function, pointer);
    if (!result)
        PyErr_FormatUnraisable("Exception ignored while a Handle freed %R with %R", pointer,
                               function);
    Py_XDECREF(result);
    PyErr_SetRaisedException(pending);
}

bool handle_begin_use(handle *self)
{
    uint64_t state = atomic_load(&self->state);
    while ((state & (HANDLE_READY | HANDLE_CLOSED)) == HANDLE_READY)
        if (atomic_compare_exchange_weak(&self->state, &state, state + HANDLE_USE))
            return true;
    return false;
}

static void leave_owner(handle *self)
{
    pobj_lock_take(&owner_of(self)->head.lock);
    if ((*self->link_to_self = self->next_sibling))
        self->next_sibling->link_to_self = self->link_to_self;
    pobj_lock_drop(&owner_of(self)->head.lock);
}

void handle_end_use(handle *self)
{
    for (; self && atomic_fetch_sub(&self->state, HANDLE_USE) < 2 * HANDLE_USE;
         self = owner_of(self)) {
        table_remove(self);
        if (owner_of(self))
            leave_owner(self);
        call_free(self->kind, self->pointer);
    }
}

/* Whether this call closed it, and so has the use that stood for its being open. */
static bool mark_closed(handle *self)
{
    return !(atomic_fetch_or(&self->state, HANDLE_CLOSED) & HANDLE_CLOSED);
}

void handle_open(handle *self, handle *owner)
{
    if (!owner) {
        atomic_fetch_add(&self->state, HANDLE_READY + HANDLE_USE);
        return;
    }
    pobj_link(&self->head);
    pobj_field_store(&self->head, &self->owner, &owner->head);
    POBJ_PAUSE("handle: about to join its owner");
    pobj_lock_take(&owner->head.lock);
    if ((self->next_sibling = owner->first_owned))
        self->next_sibling->link_to_self = &self->next_sibling;
    *(self->link_to_self = &owner->first_owned) = self;
    /* A close of the owner marks it and then reads this list, so one of us sees the other. */
    bool too_late = !handle_is_open(owner);
    atomic_fetch_add(&self->state, HANDLE_READY + HANDLE_USE + (too_late ? HANDLE_CLOSED : 0));
    pobj_lock_drop(&owner->head.lock);
    if (too_late)
        handle_end_use(self);
}

typedef struct {
    struct closing {
        PyObject *wrapper;
        bool has_use;
    } *items;
    size_t count, capacity;
} closing_list;

/* Holds and marks what the handle owns. One that is dying owns nothing, and closes itself. */
static bool mark_owned(handle *self, closing_list *list)
{
    bool fits = true;
    pobj_lock_take(&self->head.lock);
    for (handle *each = self->first_owned; fits && each; each = each->next_sibling) {
        if (!(fits = pobj_reserve((void **)&list->items, &list->capacity, list->count, 1,
                                  sizeof *list->items)))
            break;
        pobj_lock_take(&each->head.lock); /* holds up pobj_disown, so the wrapper's memory stays */
        PyObject *wrapper =
            atomic_load(&each->head.word) & POBJ_WRAPPED ? atomic_load(&each->head.wrapper) : NULL;
        if (wrapper && refcount_try_incref(wrapper))
            list->items[list->count++] = (struct closing){wrapper, mark_closed(each)};
        pobj_lock_drop(&each->head.lock);
    }
    pobj_lock_drop(&self->head.lock);
    return fits;
}

int handle_close(handle *self)
{
    if (!(atomic_load(&self->state) & HANDLE_READY))
        return 0;
    /* All are marked before any is freed, since a `free` can take long or call back. */
    closing_list list = {0};
    bool has_use = mark_closed(self), ok = mark_owned(self, &list);
    for (size_t i = 0; ok && i < list.count; i++)
        ok = mark_owned((handle *)native_of(list.items[i].wrapper), &list);
    while (list.count) {
        struct closing item = list.items[--list.count];
        if (item.has_use)
            handle_end_use((handle *)native_of(item.wrapper));
        Py_DECREF(item.wrapper);
    }
    free(list.items);
    if (has_use)
        handle_end_use(self);
    return ok ? 0 : (PyErr_NoMemory(), -1);
}

static void destroy_handle(pobj_object *object)
{
    handle *self = (handle *)object;
    if (handle_is_open(self) && mark_closed(self))
        handle_end_use(self);
    Py_XDECREF(self->pointer);
    Py_XDECREF(self->kind);
}

static const pobj_slot handle_fields[] = {
    POBJ_EDGE(handle, owner, POBJ_OWNER_EDGE | POBJ_READONLY)};

/* It is linked only once it has an owner or a field, so that the others cost a collection nothing.
 */
pobj_type handle_type = {
    .name = "pyobjpreserve.Handle",
    .size = sizeof(handle),
    .options = POBJ_FINAL,
    .flags = POBJ_HOSTED,
    .destroy = destroy_handle,
    .fields = handle_fields,
    .field_count = 1,
};
