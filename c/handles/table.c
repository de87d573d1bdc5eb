/* Finding a handle by its family and address.
 *
 * The table owns nothing, and has each handle from before it is ready until its free has returned.
 * The library can give the address out again before that, so one address may have several entries,
 * newest first. At most one of them is open and in use.
 *
 * Only attached threads take the shards' locks, and none detaches under one, so os.fork() finds
 * them free. A handle's own lock may be taken under them. */
#include "relations.h"

enum { SHARDS = 256, FIRST_CAPACITY = 8, NAP_MICROSECONDS = 50 };
#define FREEING_SECONDS 1.0 /* for which of() waits to learn that an address has been reused */

_Atomic uint64_t collecting_thread;
ptrdiff_t unfreed_garbage;
PyObject *saving_to;
Py_ssize_t first_saved;

static struct shard {
    _Alignas(128) pobj_lock lock;
    size_t size, capacity; /* a power of two, or zero */
    handle **buckets;
} shards[SHARDS];

/* By neighbourhood, since an allocator gives each thread its own. */
static struct shard *lock_shard(uintptr_t address)
{
    struct shard *shard = &shards[pobj_hash_address((void *)(address >> 12)) % SHARDS];
    pobj_lock_take(&shard->lock);
    return shard;
}

static handle **bucket(struct shard *shard, uintptr_t address)
{
    return &shard->buckets[pobj_hash_address((void *)address) & (shard->capacity - 1)];
}

/* The first match from this entry on, or NULL. */
static handle *search(handle *entry, PyObject *family, uintptr_t address)
{
    while (entry && (entry->address != address || kind_item(entry->kind, KIND_FAMILY) != family))
        entry = entry->next_in_table;
    return entry;
}

/* If memory runs out, the chains only get longer. */
static void resize(struct shard *shard, size_t capacity)
{
    handle **old = shard->buckets, **buckets = pobj_alloc_zeroed(capacity, sizeof *buckets);
    size_t old_capacity = shard->capacity;
    if (!buckets)
        return;
    shard->buckets = buckets;
    shard->capacity = capacity;
    for (size_t i = 0; i < old_capacity; i++) {
        for (handle *entry = old[i], *next; entry; entry = next) {
            handle **end = bucket(shard, entry->address);
            while (*end)
                end = &(*end)->next_in_table;
            next = entry->next_in_table;
            entry->next_in_table = NULL;
            *end = entry;
        }
    }
    free(old);
}

/* Whether this thread is running the finalizers or the frees of garbage. Between the two, once
 * CPython has saved what stayed garbage, it runs other code, which could revive nothing. */
static bool is_ending_garbage(void)
{
    return atomic_load(&collecting_thread) == this_thread()->id &&
           !(saving_to && PyList_Size(saving_to) > first_saved);
}

/* A new reference, unless it is closed, dying or garbage. The collector cannot decide between the
 * steps, since this thread stays attached. Its own thread may have what has a free to come. */
static PyObject *open_wrapper(handle *entry)
{
    /* Under the lock, pobj_disown cannot free the wrapper, nor free_dropped() revive it. */
    pobj_lock_take(&entry->head.lock);
    bool may_be_used =
        is_open(entry) && entry->watch &&
        (!refcount_weakref_is_dead(entry->watch) || (has_free(entry) && is_ending_garbage()));
    POBJ_PAUSE("table: seen open");
    bool alive = may_be_used && refcount_try_incref(wrapper_of(entry));
    pobj_lock_drop(&entry->head.lock);
    return alive ? wrapper_of(entry) : NULL;
}

PyObject *table_find(PyObject *family, uintptr_t address, bool any_freeing)
{
    struct shard *shard = lock_shard(address);
    handle *entry = shard->capacity ? search(*bucket(shard, address), family, address) : NULL;
    PyObject *wrapper = entry ? open_wrapper(entry) : NULL;
    uint64_t freeing = entry && !wrapper ? atomic_load(&entry->freed_by) : 0;
    if (freeing && (any_freeing || freeing == this_thread()->id))
        wrapper = hold(&entry->head);
    pobj_lock_drop(&shard->lock);
    return wrapper;
}

/* Whether another thread has entered it and is about to open it. That runs no Python code. */
static bool is_being_born(handle *entry)
{
    return !(atomic_load(&entry->state) & HANDLE_READY) && !is_inherited(entry) &&
           !Py_IsFinalizing();
}

/* A new reference to the wrapper of a handle that has a lock in use and a free to come, or NULL. */
static PyObject *hold_predecessor(handle *entry, PyObject *family, uintptr_t address)
{
    PyObject *wrapper = NULL;
    for (; entry && !wrapper; entry = search(entry->next_in_table, family, address))
        if ((atomic_load(&entry->state) & HANDLE_READY) && !atomic_load(&entry->freed_by) &&
            tree_is_used(lock_of(entry)))
            wrapper = hold(&entry->head);
    return wrapper;
}

typedef enum { ENTERED, TAKEN, BEING_BORN, BEING_FREED, STILL_OWNED, NO_MEMORY } outcome;

static outcome try_to_enter(struct shard *shard, handle *self, bool is_new, PyObject **rival)
{
    if (shard->size >= shard->capacity)
        resize(shard, shard->capacity ? 2 * shard->capacity : FIRST_CAPACITY);
    if (!shard->capacity)
        return NO_MEMORY;
    handle **first = bucket(shard, self->address);
    handle *entry = search(*first, kind_item(self->kind, KIND_FAMILY), self->address);
    if (entry && is_being_born(entry))
        return BEING_BORN;
    if (entry && (*rival = open_wrapper(entry)))
        return TAKEN;
    if (entry && has_free(entry) && !is_counted(entry->kind) &&
        (atomic_load(&entry->state) & HANDLE_READY)) {
        uint64_t freeing = atomic_load(&entry->freed_by);
        if (!freeing)
            return STILL_OWNED;
        if (!is_new && !thread_is_lost(freeing))
            return BEING_FREED;
    }
    if (entry && (!is_new || is_counted(self->kind)))
        *rival = hold_predecessor(entry, kind_item(self->kind, KIND_FAMILY), self->address);
    self->next_in_table = *first;
    *first = self;
    shard->size++;
    return ENTERED;
}

int table_enter(handle *self, bool is_new, PyObject **rival)
{
    outcome result;
    for (double began = 0;;) {
        struct shard *shard = lock_shard(self->address);
        result = try_to_enter(shard, self, is_new, rival);
        pobj_lock_drop(&shard->lock);
        if (result != BEING_BORN && result != BEING_FREED)
            break;
        if (!began)
            began = pobj_clock();
        if (result == BEING_FREED && pobj_clock() - began > FREEING_SECONDS)
            break;
        nap(NAP_MICROSECONDS);
    }
    if (result == NO_MEMORY)
        PyErr_NoMemory();
    else if (result != ENTERED && result != TAKEN)
        PyErr_Format(PyExc_ValueError,
                     "the pointer 0x%zx belongs to a closed handle, or to one that is garbage, "
                     "whose free is still to come",
                     (size_t)self->address);
    return result == ENTERED ? 1 : result == TAKEN ? 0 : -1;
}

void table_remove(handle *self)
{
    struct shard *shard = lock_shard(self->address);
    handle **link = bucket(shard, self->address);
    while (*link && *link != self)
        link = &(*link)->next_in_table;
    if (*link) {
        *link = self->next_in_table;
        if (--shard->size * 8 + 8 * FIRST_CAPACITY < shard->capacity)
            resize(shard, shard->capacity / 4);
    }
    pobj_lock_drop(&shard->lock);
}

void table_select(bool (*test)(handle *), wrapper_list *list)
{
    for (struct shard *shard = shards; shard < shards + SHARDS; shard++) {
        pobj_lock_take(&shard->lock);
        for (size_t i = 0; i < shard->capacity; i++) {
            for (handle *entry = shard->buckets[i]; entry; entry = entry->next_in_table) {
                if (!(atomic_load(&entry->state) & HANDLE_READY))
                    continue;
                pobj_lock_take(&entry->head.lock);
                bool passes = test(entry);
                pobj_lock_drop(&entry->head.lock);
                if (passes)
                    list_hold(list, &entry->head);
            }
        }
        pobj_lock_drop(&shard->lock);
    }
}
