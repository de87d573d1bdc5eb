/* Which other handles must be freed before a closed one.
 *
 * They are those that it owns, and its holders: the handles that have it in a field, or in a RefSet
 * or RefList in a field. An owner holds what it owns only through bind.kept.
 * Handles that wait for each other are let go by rings.c.
 *
 * Any thread may free a holder or remove an edge while another is looking. So the one that looks
 * first counts the handle as held off and has its releases watched. The other first makes its
 * change, and then reads that count or that flag. One of them sees the other. */
#include "relations.h"

_Atomic size_t handles_held_off;

static bool is_item(pobj_field edge)
{
    return pobj_target(edge) && !(edge.private_ & POBJ_EDGE_KINDS);
}

static void visit_locked(pobj_object *object, pobj_visitor visitor, void *arg)
{
    pobj_lock_take(&object->lock);
    pobj_visit(object, visitor, arg);
    pobj_lock_drop(&object->lock);
}

static void cross_off(pobj_field *edge, const char *Py_UNUSED(label), int64_t Py_UNUSED(index),
                      void *arg)
{
    pobj_object **wanted = arg;
    if (is_item(*edge) && pobj_target(*edge) == *wanted)
        *wanted = NULL;
}

static bool has_edge(pobj_object *holder, pobj_object *target)
{
    if (holder->type == &pobj_set_type)
        return pobj_set_contains(holder, target) > 0;
    int found = holder->type == &pobj_list_type ? pobj_list_contains(holder, target) : -1;
    if (found >= 0)
        return found;
    visit_locked(holder, cross_off, &target);
    return !target;
}

static bool is_above(handle *other, handle *self)
{
    if (other->top != self->top || !atomic_load(&other->owned_count))
        return false;
    while (self && self != other)
        self = self->top == other ? other : owner_of(self);
    return self;
}

typedef struct {
    handle *self;
    size_t most;
    bool within_ring;
    wrapper_list *list;
    bool has_dropped; /* a holder that is being dropped, and so is not in the list */
} question;

/* An owner cannot be freed first. But the library can reach what it keeps for as long as it can
 * reach the owner, if only from one of its other children or through a holder. */
static bool is_still_keeping(handle *owner, pobj_object *container)
{
    pobj_lock_take(&owner->head.lock);
    bool is_its_store = pobj_target(owner->kept) == container;
    pobj_lock_drop(&owner->head.lock);
    return is_its_store && !(atomic_load(&owner->state) & HANDLE_UNREACHED);
}

static bool counts_as_holder(const question *asked, handle *other, pobj_object *through)
{
    uint64_t ring = atomic_load(&asked->self->ring);
    return (atomic_load(&other->state) & (HANDLE_READY | HANDLE_FREED)) == HANDLE_READY &&
           (asked->within_ring || !ring || ring != atomic_load(&other->ring)) &&
           other != asked->self &&
           (!is_above(other, asked->self) || is_still_keeping(other, through));
}

/* Its wrapper may be dying, but a handle is whole until finish() has had its lock. */
static bool has_edge_and_free_to_come(handle *holder, pobj_object *target)
{
    pobj_lock_take(&holder->head.lock);
    if (!(atomic_load(&holder->state) & HANDLE_FREED))
        pobj_visit(&holder->head, cross_off, &target);
    pobj_lock_drop(&holder->head.lock);
    return !target;
}

/* The target is the handle itself, or a container that may have it. */
static void follow_hints(question *asked, pobj_held *target)
{
    pobj_holder_cursor cursor = {0};
    pobj_object *hint, *item = &asked->self->head;
    if (!(atomic_load(&target->head.flags) & POBJ_WATCHED))
        atomic_fetch_or(&target->head.flags, POBJ_WATCHED);
    while (asked->list->count < asked->most && (hint = pobj_next_holder(target, &cursor))) {
        PyObject *wrapper = hold(hint);
        bool is_container = hint->type->options & POBJ_CONTAINER;
        bool holds = !is_container && counts_as_holder(asked, (handle *)hint, &target->head) &&
                     has_edge_and_free_to_come((handle *)hint, &target->head) &&
                     (&target->head == item || has_edge(&target->head, item));
        if (wrapper && is_container)
            follow_hints(asked, (pobj_held *)hint);
        else if (holds && wrapper)
            list_add(asked->list, wrapper);
        else if (holds)
            asked->has_dropped = true;
        else if (!POBJ_STRONG(atomic_load(&hint->word)) ||
                 (!is_container && (atomic_load(&((handle *)hint)->state) & HANDLE_FREED)))
            pobj_drop_holder(target, hint);
        Py_XDECREF(wrapper);
        pobj_weak_release(hint);
    }
}

bool find_holders(handle *self, size_t most, bool within_ring, wrapper_list *list)
{
    most = most > SIZE_MAX - list->count ? SIZE_MAX : list->count + most;
    question asked = {self, most, within_ring, list, false};
    follow_hints(&asked, &self->held);
    return asked.has_dropped;
}

bool is_held_from_outside(handle *self, handle *top, bool top_counts, departure *leaving)
{
    wrapper_list holders = {0};
    bool found = false;
    if (POBJ_STRONG(atomic_load(&self->head.word)) > 1)
        leaving->is_likely |= found = find_holders(self, SIZE_MAX, true, &holders);
    for (size_t i = 0; !found && i < holders.count; i++) {
        handle *each = as_handle(holders.items[i]);
        found = each == top ? top_counts : !is_above(top, each);
        if (found) {
            leaving->is_likely |= atomic_load(&each->state) & HANDLE_DUE;
            leaving->thread = atomic_load(&each->freed_by);
        }
    }
    list_drop(&holders);
    return found;
}

void find_owned(handle *self, size_t most, wrapper_list *list)
{
    if (!atomic_load(&self->owned_count))
        return;
    pobj_lock_take(&self->head.lock);
    for (handle *each = self->first_owned; each && most; each = each->next_sibling)
        most -= list_hold(list, &each->head);
    pobj_lock_drop(&self->head.lock);
}

/* The edge keeps the pin, and so the wrapper. */
static void add_target(pobj_field *edge, const char *Py_UNUSED(label), int64_t Py_UNUSED(index),
                       void *list)
{
    pobj_object *target = pobj_target(*edge);
    if (target && !pobj_is_weak(*edge) && (atomic_load(&target->word) & POBJ_WRAPPED))
        list_add(list, atomic_load(&target->wrapper));
}

static void add_waiting(pobj_field *edge, const char *label, int64_t index, void *list)
{
    pobj_object *target = is_item(*edge) ? pobj_target(*edge) : NULL;
    if (target && (target->type->options & POBJ_HANDLE) &&
        is_idle(atomic_load(&((handle *)target)->state)))
        add_target(edge, label, index, list);
}

static void add_container(pobj_field *edge, const char *label, int64_t index, void *list)
{
    if (is_item(*edge) && (pobj_target(*edge)->type->options & POBJ_CONTAINER))
        add_target(edge, label, index, list);
}

void find_waiting(pobj_object *holder, wrapper_list *list)
{
    wrapper_list containers = {0};
    visit_locked(holder, add_waiting, list);
    if (holder->type->options & POBJ_HANDLE)
        visit_locked(holder, add_container, &containers);
    for (size_t i = 0; i < containers.count; i++)
        visit_locked(native_of(containers.items[i]), add_waiting, list);
    list_drop(&containers);
}

static bool has_hints(handle *self)
{
    pobj_lock_take(&self->head.lock);
    bool found = self->held.holders;
    pobj_lock_drop(&self->head.lock);
    return found;
}

bool may_be_on_ring(handle *self)
{
    uint64_t state = atomic_load(&self->state);
    if (!is_idle(state) || (state & HANDLE_SEARCHED))
        return false;
    handle *owner = owner_of(self);
    /* An owner is asked after each of its children, and a search can end sooner than the look
     * below. */
    if (atomic_load(&self->owned_count) || (owner && is_idle(atomic_load(&owner->state))))
        return true;
    wrapper_list waiting = {0};
    find_waiting(&self->head, &waiting);
    bool found = waiting.count;
    list_drop(&waiting);
    return found;
}

bool is_held_off(handle *self, bool *by_idle)
{
    *by_idle = false;
    if (POBJ_STRONG(atomic_load(&self->head.word)) == 1) /* no edge leads to it */
        return false;
    wrapper_list first = {0};
    bool owns = atomic_load(&self->owned_count), has_dropped = false;
    if (has_hints(self)) {
        atomic_fetch_add(&handles_held_off, 1);
        if (atomic_fetch_or(&self->state, HANDLE_HELD_OFF) & (HANDLE_HELD_OFF | HANDLE_DUE))
            atomic_fetch_sub(&handles_held_off, 1);
        has_dropped = find_holders(self, 1, false, &first);
        POBJ_PAUSE("holders: looked");
    }
    bool held = owns || has_dropped || first.count || first.out_of_memory;
    if (owns && !first.count && atomic_load(&handles_held_off))
        find_owned(self, 1, &first);
    *by_idle = first.count && is_idle(atomic_load(&as_handle(first.items[0])->state));
    list_drop(&first);
    return held;
}

/* ---- For _handles/_order.py ---- */

static PyObject *targets_of(PyObject *Py_UNUSED(module), PyObject *wrapper)
{
    wrapper_list list = {0};
    if (has_native(wrapper))
        visit_locked(native_of(wrapper), add_target, &list);
    return list_export(&list);
}

PyMethodDef holder_functions[] = {{"targets_of", targets_of, METH_O, NULL}, {0}};
