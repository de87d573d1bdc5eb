/* The lock of a tree of owners: one re-entrant lock, to which a free can be left.
 *
 * One word has the holder's thread, its number of holds and five flags, and any threads race on it
 * with compare-and-swap. verify/models/tree.pml checks the first two rules.
 *
 * 1. A free never waits. If the lock is held, it sets LEFT and joins the root's list, both under
 *    the root's spin lock. The last hold cannot end while LEFT is set.
 * 2. Until a tree is USED, frees do not exclude each other: a binding that never takes the lock has
 *    its own. They are counted as CASUAL holds, with the fork epoch in place of a thread, so that
 *    the first locker can wait for them.
 * 3. Two trees are joined by the thread that holds both. The lower root's word then says JOINED for
 *    good, and its holds and its list move to the other. A root keeps the memory of the one that it
 *    has joined, and ranks keep those chains short. A handle can also be born joined, to the
 *    lock of a closed one for the same object.
 *
 * A waiter polls, detached, so no wake-up can be lost to a fork or a signal. After a millisecond it
 * sets WANTED, and then only such waiters may take the lock. */
#include "relations.h"

enum {
    USED = 1 << 0,
    LEFT = 1 << 1,
    WANTED = 1 << 2,
    CASUAL = 1 << 3,
    JOINED = 1 << 4,
    HOLD = 1 << 5,
    HOLDER_SHIFT = 28,
    MOST_HOLDS = 1 << 20, /* and room for the sums that joins make */
};
enum { SHORTEST_NAP = 20, LONGEST_NAP = 2000, STARVED = 1000 /* microseconds */ };

static uint64_t holder_of(uint64_t word) { return word >> HOLDER_SHIFT; }
static uint64_t holds_of(uint64_t word) { return word % ((uint64_t)1 << HOLDER_SHIFT) / HOLD; }
static uint64_t lasting_flags(uint64_t word) { return word & (USED | LEFT | WANTED); }

static uint64_t held_once(uint64_t word, uint64_t holder)
{
    return lasting_flags(word) | HOLD | holder << HOLDER_SHIFT;
}

static bool is_held_by(uint64_t word, thread *me)
{
    return !(word & CASUAL) && holder_of(word) == me->id;
}

static bool swap(handle *root, uint64_t *seen, uint64_t word)
{
    return atomic_compare_exchange_weak(&root->lock_word, seen, word);
}

handle *tree_root(handle *tree)
{
    while (POBJ_UNLIKELY(atomic_load(&tree->lock_word) & JOINED))
        tree = tree->joined;
    return tree;
}

bool tree_is_used(handle *tree) { return atomic_load(&tree->lock_word) & USED; }

void tree_mark_used(handle *tree, bool is_unpublished)
{
    if (is_unpublished)
        atomic_store_explicit(&tree->lock_word, USED, memory_order_relaxed);
    else if (!tree_is_used(tree))
        atomic_fetch_or(&tree->lock_word, USED);
}

/* ---- Waiting, and finding rings of waits ---- */

/* It lives on the waiting thread's stack. */
typedef struct waiter {
    uint64_t thread;
    const frame *frames;
    double began;
    bool is_seen;          /* by the search for a ring */
    handle *root;          /* the lock that it waits for, */
    const obstacle *other; /* or else the thread */
    struct waiter *next;
} waiter;

static pobj_lock waiters_lock;
static waiter *waiters;

/* While the root's word says CASUAL, these are all the holds that a thread has. */
static uint64_t count_frees(const frame *frames, handle *root)
{
    uint64_t count = 0;
    for (const frame *each = frames; each; each = each->outer)
        count += each->tree == root;
    return count;
}

/* On the handle, or on one that it owns. */
static bool is_in_call(const waiter *other, handle *ending)
{
    for (const frame *each = other->frames; ending && each; each = each->outer)
        for (size_t i = 0; i < each->used_count; i++)
            for (handle *used = each->used[i]; used; used = owner_of(used))
                if (used == ending)
                    return true;
    return false;
}

/* Under waiters_lock, so no thread in the list can give up a lock meanwhile. But one that began to
 * wait after another had seen its borrow may have ended that first. The other will look again. */
static bool is_blocked_by(const waiter *one, const waiter *other)
{
    if (!one->root)
        return (one->other->thread == other->thread && other->began < one->other->last_look) ||
               is_in_call(other, one->other->ending);
    uint64_t word = atomic_load(&one->root->lock_word);
    return word & CASUAL ? count_frees(other->frames, one->root) > 0
                         : holder_of(word) == other->thread;
}

/* Whether a chain of waits leads from one waiter to the newest, which heads the list. */
static bool leads_to(const waiter *from, waiter *newest)
{
    for (waiter *each = newest; each; each = each->next) {
        if (each->is_seen || each->thread == from->thread || !is_blocked_by(from, each))
            continue;
        each->is_seen = true;
        if (each == newest || leads_to(each, newest))
            return true;
    }
    return false;
}

static bool closes_a_ring(waiter *newest)
{
    for (waiter *each = newest; each; each = each->next)
        each->is_seen = false;
    return leads_to(newest, newest);
}

static int begin_wait(waiter *entry, const char *caller)
{
    pobj_lock_take(&waiters_lock);
    entry->next = waiters;
    bool is_ring = closes_a_ring(entry);
    if (!is_ring)
        waiters = entry;
    pobj_lock_drop(&waiters_lock);
    if (is_ring)
        PyErr_Format(PyExc_RuntimeError,
                     "%s() would deadlock: it must wait for a thread that is itself waiting for a "
                     "lock or a borrow of this thread",
                     caller);
    return is_ring ? -1 : 0;
}

static void end_wait(waiter *entry)
{
    pobj_lock_take(&waiters_lock);
    waiter **link = &waiters;
    while (*link && *link != entry)
        link = &(*link)->next;
    if (*link) /* missing in a child that a signal handler forked */
        *link = entry->next;
    pobj_lock_drop(&waiters_lock);
}

void begin_look(obstacle *found)
{
    found->last_look = pobj_clock();
    if (!found->first_look)
        found->first_look = found->last_look;
}

int wait_for_thread(const obstacle *found, thread *me, const char *caller)
{
    waiter entry = {
        .thread = me->id, .frames = me->top, .began = found->first_look, .other = found};
    if (begin_wait(&entry, caller) < 0)
        return -1;
    nap(10 * SHORTEST_NAP);
    end_wait(&entry);
    return PyErr_CheckSignals();
}

/* ---- Calls ---- */

static bool try_to_lock(handle *root, thread *me, bool starved)
{
    uint64_t word = atomic_load(&root->lock_word);
    for (;;) {
        uint64_t next;
        if (!(word & JOINED) && !holds_of(word) && (starved || !(word & WANTED)))
            next = (held_once(word, me->id) | USED) & ~(uint64_t)WANTED;
        else if (is_held_by(word, me) && holds_of(word) < MOST_HOLDS)
            next = word + HOLD;
        else
            return false;
        if (swap(root, &word, next))
            return true;
    }
}

/* A casual free is still in the library when it locks its own tree. So it keeps its hold, which
 * becomes the lock once the other threads' have ended. */
static bool try_to_lock_from_free(handle *root, thread *me)
{
    uint64_t word = atomic_load(&root->lock_word);
    while ((word & CASUAL) && holds_of(word) == count_frees(me->top, root))
        if (swap(root, &word,
                 (held_once(word, me->id) & ~(uint64_t)WANTED) + holds_of(word) * HOLD))
            return true;
    return false;
}

static int refuse_hopeless_wait(uint64_t word, thread *me, const char *caller)
{
    if (is_held_by(word, me)) {
        PyErr_Format(PyExc_RecursionError, "%s() holds its lock %d times over", caller, MOST_HOLDS);
        return -1;
    }
    bool is_lost = word & CASUAL
                       ? holder_of(word) != atomic_load(&pobj_fork_epoch) || Py_IsFinalizing()
                       : holds_of(word) && thread_is_lost(holder_of(word));
    if (is_lost)
        PyErr_Format(
            PyExc_RuntimeError,
            "%s() cannot use this handle: a thread was in the library with it, and did not "
            "survive the fork or the interpreter's exit",
            caller);
    return is_lost ? -1 : 0;
}

static POBJ_COLD int wait_for_lock(handle *root, thread *me, const char *caller)
{
    tree_mark_used(root, false);
    waiter entry = {.thread = me->id, .frames = me->top, .began = pobj_clock(), .root = root};
    if (begin_wait(&entry, caller) < 0)
        return -1;
    int status = 1;
    for (double waited = 0;
         !try_to_lock(root, me, waited >= STARVED) && !try_to_lock_from_free(root, me);) {
        uint64_t word = atomic_load(&root->lock_word);
        if ((status = word & JOINED ? 0 : refuse_hopeless_wait(word, me, caller) < 0 ? -1 : 1) < 1)
            break;
        if (waited >= STARVED && !(word & WANTED))
            atomic_fetch_or(&root->lock_word, WANTED);
        nap(waited < 16 * LONGEST_NAP ? SHORTEST_NAP + (uint32_t)waited / 16 : LONGEST_NAP);
        if ((status = PyErr_CheckSignals() < 0 ? -1 : 1) < 1)
            break;
        waited = (pobj_clock() - entry.began) * 1e6;
    }
    end_wait(&entry);
    return status;
}

int tree_lock(handle *root, thread *me, const char *caller)
{
    return try_to_lock(root, me, false) ? 1 : wait_for_lock(root, me, caller);
}

int tree_lock_root_of(handle *tree, thread *me, const char *caller)
{
    int status;
    while ((status = tree_lock(tree_root(tree), me, caller)) == 0) {
    }
    return status < 0 ? -1 : 0;
}

handle *tree_take_left(handle *tree)
{
    handle *root = tree_root(tree);
    pobj_lock_take(&root->head.lock);
    atomic_fetch_and(&root->lock_word, ~(uint64_t)LEFT);
    handle *first = root->left;
    root->left = NULL;
    pobj_lock_drop(&root->head.lock);
    return first;
}

handle *tree_unlock(handle *tree, thread *me)
{
    uint64_t word = atomic_load(&tree->lock_word);
    for (;;) {
        if (POBJ_UNLIKELY(word & JOINED)) {
            word = atomic_load(&(tree = tree->joined)->lock_word);
            continue;
        }
        POBJ_ASSERT(holds_of(word));
        if (holds_of(word) > 1 || !(word & LEFT)) {
            if (swap(tree, &word, holds_of(word) > 1 ? word - HOLD : lasting_flags(word)))
                return NULL;
        } else if (swap(tree, &word, held_once(word, me->id))) { /* it may have been another's */
            handle *first = tree_take_left(tree);
            if (first)
                return first;
            word = atomic_load(&tree->lock_word);
        }
    }
}

/* ---- Frees ---- */

/* The word once this thread has leave to free, or zero. */
static uint64_t with_leave(uint64_t word, thread *me, bool even_if_mine)
{
    uint64_t epoch = atomic_load(&pobj_fork_epoch);
    if (word & JOINED)
        return 0;
    if (!holds_of(word))
        return word & USED ? held_once(word, me->id) : held_once(word, epoch) | CASUAL;
    if (!(word & USED))
        return word + HOLD;
    return even_if_mine && is_held_by(word, me) ? word + HOLD : 0;
}

static POBJ_APART bool leave_to_holder(handle *root, uint64_t word, handle *due)
{
    POBJ_PAUSE("tree: about to leave a free");
    pobj_lock_take(&root->head.lock);
    bool is_left = atomic_compare_exchange_strong(&root->lock_word, &word, word | LEFT);
    if (is_left) {
        Py_INCREF(wrapper_of(due));
        due->next_left = root->left;
        POBJ_FORK_ORDER();
        root->left = due;
    }
    pobj_lock_drop(&root->head.lock);
    return is_left;
}

bool tree_ask_to_free(handle *due, thread *me, bool even_if_mine)
{
    for (;;) {
        handle *root = tree_root(due->tree);
        uint64_t word = atomic_load(&root->lock_word), next = with_leave(word, me, even_if_mine);
        if (next && swap(root, &word, next))
            return true;
        if (!next && !(word & JOINED) && leave_to_holder(root, word, due))
            return false;
    }
}

/* ---- Joining ---- */

static void point_to_root(handle *lower, handle *upper)
{
    pobj_weak_retain(&upper->head);
    atomic_fetch_add(&upper->joiners, 1);
    lower->joined = upper;
}

void tree_join_at_birth(handle *newborn, handle *tree)
{
    point_to_root(newborn, tree_root(tree));
    atomic_store(&newborn->lock_word, JOINED | USED);
}

void tree_join(handle *one, handle *other)
{
    handle *upper = tree_root(one), *lower = tree_root(other);
    if (upper == lower)
        return;
    if (upper->rank < lower->rank) {
        lower = upper;
        upper = tree_root(other);
    }
    upper->rank += upper->rank == lower->rank;
    point_to_root(lower, upper);
    /* The holds first: a borrow's hold can end on any thread, and must find itself there. */
    pobj_lock_take(&lower->head.lock);
    for (uint64_t word = atomic_load(&lower->lock_word);;) {
        uint64_t moved = holds_of(word) * HOLD;
        atomic_fetch_add(&upper->lock_word, moved);
        if (swap(lower, &word, JOINED | USED))
            break;
        atomic_fetch_sub(&upper->lock_word, moved);
    }
    handle *first = lower->left, *last = first;
    lower->left = NULL;
    pobj_lock_drop(&lower->head.lock);
    if (!first)
        return;
    while (last->next_left)
        last = last->next_left;
    pobj_lock_take(&upper->head.lock);
    last->next_left = upper->left;
    upper->left = first;
    atomic_fetch_or(&upper->lock_word, LEFT);
    pobj_lock_drop(&upper->head.lock);
}

/* A root is needed while it lives, and while any that has joined it is needed. */
void tree_leave(handle *tree)
{
    if ((!atomic_load(&tree->joiners) || !atomic_fetch_sub(&tree->joiners, 1)) && tree->joined) {
        tree_leave(tree->joined);
        pobj_weak_release(&tree->joined->head);
    }
}

static void after_fork_in_child(void) { waiters = NULL; }

int tree_setup(void)
{
    return pobj_on_fork(NULL, NULL, after_fork_in_child) == 0 ? 0 : (PyErr_NoMemory(), -1);
}
