/* Finding a handle by its family and address.
 *
 * The table owns nothing. A handle leaves it just before its `free` runs, since the address can be
 * reused from then on. Each handle has a weakref to its wrapper, which tells a search that the
 * collector has condemned it.
 *
 * Only attached threads take these locks, and none detaches under one, so os.fork() finds them
 * free. */
#include "handle.h"

enum { SHARDS = 256, FIRST_CAPACITY = 8 };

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

/* The link to the entry, or the empty one at the end of its chain. The shard has buckets. */
static handle **search(struct shard *shard, PyObject *family, uintptr_t address)
{
    handle **link = bucket(shard, address);
    while (*link && ((*link)->address != address || family_of((*link)->kind) != family))
        link = &(*link)->next_in_table;
    return link;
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
            next = entry->next_in_table;
            entry->next_in_table = *bucket(shard, entry->address);
            *bucket(shard, entry->address) = entry;
        }
    }
    free(old);
}

/* Under the shard's lock. A new reference, unless it is closed, dying or condemned. The collector
 * cannot decide between the two steps, since this thread stays attached. */
static PyObject *wrapper_of(handle *entry)
{
    if (!entry || !handle_is_open(entry))
        return NULL;
    pobj_lock_take(&entry->head.lock); /* holds up pobj_disown, so both objects' memory stays */
    PyObject *weakref = atomic_load(&entry->head.weakref),
             *wrapper = atomic_load(&entry->head.wrapper);
    bool alive = weakref && !refcount_weakref_is_dead(weakref) && refcount_try_incref(wrapper);
    pobj_lock_drop(&entry->head.lock);
    return alive ? wrapper : NULL;
}

PyObject *table_find(PyObject *family, uintptr_t address)
{
    struct shard *shard = lock_shard(address);
    PyObject *wrapper = shard->capacity ? wrapper_of(*search(shard, family, address)) : NULL;
    pobj_lock_drop(&shard->lock);
    return wrapper;
}

/* Whether another thread has entered it and is about to open it. That runs no Python code. */
static bool is_being_born(handle *entry)
{
    return !(atomic_load(&entry->state) & HANDLE_READY) &&
           entry->fork_epoch == atomic_load(&pobj_fork_epoch) && !Py_IsFinalizing();
}

static bool is_dying(handle *entry) { return !(atomic_load(&entry->head.word) & POBJ_WRAPPED); }

typedef enum { ENTERED, TAKEN, TRY_AGAIN, STILL_OWNED, NO_MEMORY } outcome;

static outcome try_to_enter(struct shard *shard, handle *self, PyObject **rival)
{
    if (shard->size >= shard->capacity)
        resize(shard, shard->capacity ? 2 * shard->capacity : FIRST_CAPACITY);
    if (!shard->capacity)
        return NO_MEMORY;
    handle **link = search(shard, family_of(self->kind), self->address), *entry = *link;
    if (entry && is_being_born(entry))
        return TRY_AGAIN;
    if ((*rival = wrapper_of(entry)))
        return TAKEN;
    if (entry && (atomic_load(&entry->state) & HANDLE_CLOSED) && is_sole_owner(entry->kind) &&
        !is_dying(entry))
        return STILL_OWNED;
    /* An entry that is still here has no more use for its address, and makes way. */
    self->next_in_table = entry ? entry->next_in_table : NULL;
    self->fork_epoch = atomic_load(&pobj_fork_epoch);
    *link = self;
    shard->size += !entry;
    return ENTERED;
}

int table_enter(handle *self, PyObject **rival)
{
    outcome result;
    for (;;) {
        struct shard *shard = lock_shard(self->address);
        result = try_to_enter(shard, self, rival);
        pobj_lock_drop(&shard->lock);
        if (result != TRY_AGAIN)
            break;
        Py_BEGIN_ALLOW_THREADS
        pobj_thread_yield();
        Py_END_ALLOW_THREADS
    }
    if (result == NO_MEMORY)
        PyErr_NoMemory();
    if (result == STILL_OWNED)
        PyErr_Format(
            PyExc_ValueError,
            "the pointer 0x%zx belongs to a closed handle, which will free it when its last "
            "borrow ends",
            (size_t)self->address);
    return result == ENTERED ? 1 : result == TAKEN ? 0 : -1;
}

void table_remove(handle *self)
{
    struct shard *shard = lock_shard(self->address);
    handle **link = shard->capacity ? search(shard, family_of(self->kind), self->address) : NULL;
    if (link && *link == self) {
        *link = self->next_in_table;
        if (--shard->size * 8 + 8 * FIRST_CAPACITY < shard->capacity)
            resize(shard, shard->capacity / 4);
    }
    pobj_lock_drop(&shard->lock);
}
