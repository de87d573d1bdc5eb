/* The two endings that take the lock and may wait: close(), and a call that consumes a handle.
 *
 * Neither waits for a use that could never end: one of its own thread, of a thread that is lost, or
 * a view. Other threads begin and end uses meanwhile, so each survey is only good for deciding
 * whether to look again. What makes a free safe is in free.c. */
#include "lifetime.h"

#define HAND_OVER_SECONDS 1.0 /* far more than a drop on another thread needs to reach the lock */
enum { MOST_TRIES = 2000 };

typedef struct {
    use_tally uses;
    size_t arriving; /* owned handles that a drop or a free on another thread is dealing with */
    uint64_t freeing_thread;
    bool is_stuck; /* on a free that no thread may be about to run */
} survey;

static survey survey_tree(handle *self, thread *me)
{
    survey found = {0};
    wrapper_list all = {0};
    list_add(&all, wrapper_of(self));
    for (size_t i = 0; i < all.count; i++) {
        handle *each = as_handle(all.items[i]);
        size_t before = all.count, owned = atomic_load(&each->owned_count);
        uint64_t state = atomic_load(&each->state), freeing = atomic_load(&each->freed_by);
        find_owned(each, SIZE_MAX, &all);
        tally_uses(each, me, &found.uses);
        found.is_stuck |= is_inherited(each) || Py_IsFinalizing() || !is_on_its_thread(each, me);
        if (is_inherited(each) || Py_IsFinalizing() || (state & HANDLE_FREED))
            continue;
        found.arriving += all.count - before < owned;
        if (freeing && freeing != me->id)
            found.freeing_thread = freeing;
        else if (!freeing && (state & HANDLE_DUE) && is_on_its_thread(each, me))
            found.arriving++;
    }
    list_drop(&all);
    return found;
}

static bool is_freed(handle *self) { return atomic_load(&self->state) & HANDLE_FREED; }

/* Fills an empty list with all that a handle owns, at any depth, each after its owner. */
static void find_all_owned(handle *self, wrapper_list *list)
{
    find_owned(self, SIZE_MAX, list);
    for (size_t i = 0; i < list->count; i++)
        find_owned(as_handle(list->items[i]), SIZE_MAX, list);
}

/* Whether it, or what it owns, has a holder other than those that it owns. */
static bool is_held(handle *self, bool by_itself_too, departure *leaving)
{
    if (is_held_from_outside(self, self, by_itself_too, leaving))
        return true;
    wrapper_list owned = {0};
    bool found = false;
    find_all_owned(self, &owned);
    for (size_t i = 0; !found && i < owned.count; i++)
        found = is_held_from_outside(as_handle(owned.items[i]), self, by_itself_too, leaving);
    list_drop(&owned);
    return found;
}

/* Children first. */
static void settle_tree(handle *self, closing *how)
{
    wrapper_list owned = {0};
    find_all_owned(self, &owned);
    for (size_t i = owned.count; i--;)
        settle(as_handle(owned.items[i]), how);
    settle(self, how);
    list_drop(&owned);
}

/* False if something lasting holds off the free. Otherwise a thread has yet to get round to it, as
 * between two frees. That may be this thread, further up its stack, so this does what it can. */
static bool hurry_along(handle *self, const survey *found, closing *how)
{
    const use_tally *uses = &found->uses;
    if (found->arriving)
        return true;
    if (uses->views || uses->own || uses->lost || uses->others || found->is_stuck ||
        is_held(self, false, &(departure){0}))
        return false;
    settle_tree(self, how);
    return true;
}

/* Outside any call, the holder of the lock may as well run now what has been left to it. */
static void catch_up(handle *self, thread *me, closing *how)
{
    if (!me->top)
        run_left(tree_take_left(self->tree), true, how);
}

/* A child that another thread drops just now holds off the free, until it is left to us. */
static int await_hand_overs(handle *self, thread *me, closing *how)
{
    for (double began = pobj_clock(); !me->top && pobj_clock() - began < HAND_OVER_SECONDS;) {
        survey found = survey_tree(self, me);
        catch_up(self, me, how);
        settle(self, how);
        if (is_freed(self) || !hurry_along(self, &found, how) || is_freed(self))
            break;
        if (wait_for_thread(&(obstacle){0}, me, "close") < 0)
            return -1;
    }
    return 0;
}

static int await_other_threads(handle *self, thread *me, closing *how)
{
    obstacle other = {0};
    /* One more round than seems needed: a use ends a moment before its thread claims the free. */
    for (unsigned quiet = 0, tries = 0; !is_freed(self) && quiet < 2;) {
        begin_look(&other);
        survey found = survey_tree(self, me);
        bool is_busy = found.uses.others || found.freeing_thread ||
                       (!me->top && hurry_along(self, &found, how) && ++tries < MOST_TRIES);
        quiet = is_busy ? 0 : quiet + 1;
        settle(self, how);
        other.ending = found.uses.others ? self : NULL;
        other.thread = found.uses.others ? found.uses.other_thread : found.freeing_thread;
        if (!is_freed(self) && wait_for_thread(&other, me, "close") < 0)
            return -1;
    }
    return 0;
}

int close_explicitly(handle *self, bool wait)
{
    thread *me = this_thread();
    closing how = {0};
    int status = 0;
    if (!(atomic_load(&self->state) & HANDLE_READY) || is_freed(self))
        return 0;
    if (is_open(self) && !is_on_its_thread(self, me))
        return refuse_thread(self, "close(): this");
    creator_catch_up(me);
    bool locks = self->tree && tree_is_used(self->tree);
    if (locks && tree_lock_root_of(self->tree, me, "close") < 0)
        return -1;
    uint64_t freeing = atomic_load(&self->freed_by); /* which free_dropped() may do unlocked */
    wait |= locks && freeing && freeing != me->id;
    if (is_open(self) && atomic_load(&self->owned_count))
        call_close_methods(self, &how);
    close_quietly(self, &how);
    if (locks && !is_freed(self))
        status = await_hand_overs(self, me, &how);
    if (locks)
        unlock_tree(self->tree, me, &how);
    if (wait && status == 0)
        status = await_other_threads(self, me, &how);
    if (status == 0)
        return raise_errors(&how);
    PyObject *interrupt = PyErr_GetRaisedException();
    if (how.errors && raise_errors(&how) < 0)
        PyException_SetContext(interrupt, PyErr_GetRaisedException());
    PyErr_SetRaisedException(interrupt);
    return -1;
}

/* ---- Consuming ---- */

static int refuse(PyObject *error, handle *self, const char *caller, const char *why)
{
    PyErr_Format(error, "%s() cannot consume this %s: %s", caller,
                 Py_TYPE(wrapper_of(self))->tp_name, why);
    return -1;
}

static bool is_used_only_once(handle *self)
{
    return atomic_load(&self->state) / HANDLE_USE == 2 && !atomic_load(&self->owned_count);
}

static bool may_outwait(const departure *leaving, thread *me, retry *again)
{
    if (!leaving->thread)
        return leaving->is_likely && ++again->holder_tries < MOST_TRIES;
    again->found.thread = leaving->thread;
    return leaving->thread != me->id && !thread_is_lost(leaving->thread);
}

int prepare_to_consume(handle *self, thread *me, bool locked, const char *caller, retry *again)
{
    bool runs_left = locked && self->tree && !me->top->outer;
    if (self->is_part || is_inside_owner(self))
        return refuse(PyExc_ValueError, self, caller, "it is a part of its owner");
    begin_look(&again->found);
    /* A holder that has been dropped can live until another thread's collection ends. */
    uint64_t collector = atomic_load(&mirroring_thread);
    departure leaving = {.is_likely = collector && collector != pobj_thread_id()};
    if (is_held(self, true, &leaving)) {
        if (runs_left)
            run_left(tree_take_left(self->tree), true, NULL);
        return may_outwait(&leaving, me, again)
                   ? 0
                   : refuse(PyExc_ValueError, self, caller,
                            "another handle holds it, or what it owns is held or kept");
    }
    if (is_used_only_once(self))
        return 1;
    survey found = survey_tree(self, me);
    if (found.uses.views)
        return refuse(PyExc_BufferError, self, caller, "a view of its memory is alive");
    if (found.uses.own > 1)
        return refuse(PyExc_RuntimeError, self, caller,
                      "this thread is using it, or a handle that it owns");
    if (found.uses.lost)
        return refuse(PyExc_RuntimeError, self, caller,
                      "a thread that did not survive the fork, or the exit, was using it");
    again->found.ending = found.uses.others ? self : NULL;
    again->found.thread = found.uses.other_thread;
    if (found.uses.others)
        return 0;
    closing how = {0};
    close_owned(self, &how);
    if (runs_left)
        run_left(tree_take_left(self->tree), true, &how);
    if (raise_errors(&how) < 0)
        return -1;
    if (is_used_only_once(self))
        return !is_held(self, true, &leaving); /* which a close method may have given it */
    found = survey_tree(self, me);
    bool will_change = found.uses.others || found.uses.views || found.freeing_thread ||
                       !is_open(self) || ++again->tries < (found.arriving ? MOST_TRIES : 3);
    return will_change ? 0
                       : refuse(PyExc_RuntimeError, self, caller,
                                "a handle that it owns cannot be freed yet");
}

bool begin_consuming(handle *self, thread *me)
{
    POBJ_PAUSE("consume: prepared");
    uint64_t state = atomic_load(&self->state);
    do
        if ((state & HANDLE_CLOSED) || state / HANDLE_USE != 2)
            return false;
    while (!atomic_compare_exchange_weak(&self->state, &state,
                                         (state | HANDLE_CLOSED | HANDLE_CONSUMED) - HANDLE_USE));
    atomic_store(&self->closed_epoch, atomic_load(&pobj_fork_epoch));
    /* Without the lock, a child may have joined since the last look. No more can now. */
    if (atomic_load(&self->owned_count)) {
        close_owned(self, NULL);
        if (atomic_load(&self->owned_count))
            return false;
    }
    /* Or a call may have kept it. */
    if (is_held(self, true, &(departure){0})) {
        atomic_fetch_and(&self->state, ~(uint64_t)HANDLE_CONSUMED);
        return false;
    }
    atomic_store(&self->freed_by, me->id);
    return true;
}

void end_consuming(handle *self, bool is_gone)
{
    if (!is_gone) {
        atomic_store(&self->freed_by, 0);
        return;
    }
    atomic_fetch_or(&self->state, HANDLE_DUE);
    settle_consumed(self);
}
