/* Every live object, in lists that are sharded by creating thread.
 *
 * The collector finds its roots here without walking the Python heap, and the census finds
 * everything. Objects that may have edges are listed apart, so the others cost a collection
 * nothing. An object stays listed, and its memory valid, until its destruction ends.
 *
 * The collector's walk holds no lock, so that no release waits for it. Instead, the linked objects
 * that die meanwhile are parked: they stay listed, and the walker frees them afterwards. */
#include "core.h"

enum { SHARDS = 64, UNPARK_BATCH = 256 };

static struct shard {
    _Alignas(128) pobj_lock lock;
    pobj_object *newest[2]; /* indexed by "is linked" */
    size_t length[2];
    pobj_object *aged;   /* the newest linked object that a walk has seen */
    pobj_object *parked; /* a list, through `next` */
    bool walking;
    _Atomic size_t counted; /* written under the lock */
} shards[SHARDS];

static _Atomic uint32_t threads_seen;
static POBJ_THREAD_LOCAL uint32_t own_shard; /* plus one */

static void insert(struct shard *shard, pobj_object *object, bool linked)
{
    POBJ_ASSERT_LOCKED(shard->lock);
    object->newer = NULL;
    object->older = shard->newest[linked];
    if (object->older)
        object->older->newer = object;
    shard->newest[linked] = object;
    shard->length[linked]++;
}

static void remove_from(struct shard *shard, pobj_object *object, bool linked)
{
    POBJ_ASSERT_LOCKED(shard->lock);
    POBJ_ASSERT(!(linked && shard->walking));
    if (shard->aged == object)
        shard->aged = object->older;
    if (object->older)
        object->older->newer = object->newer;
    *(object->newer ? &object->newer->older : &shard->newest[linked]) = object->older;
    shard->length[linked]--;
}

static void count(struct shard *shard, const pobj_object *object, size_t change)
{
    /* Release: pairs with the loads in pobj_live_count. */
    if (!(object->type->options & POBJ_UNCOUNTED))
        atomic_store_explicit(&shard->counted, atomic_load(&shard->counted) + change,
                              memory_order_release);
}

static struct shard *lock_shard_of(pobj_object *object)
{
    struct shard *shard = &shards[(atomic_load(&object->flags) >> POBJ_SHARD_SHIFT) % SHARDS];
    pobj_lock_take(&shard->lock);
    return shard;
}

void pobj_register(pobj_object *object)
{
    uint32_t index = own_shard, flags = atomic_load(&object->flags);
    if (POBJ_UNLIKELY(!index)) {
        own_shard = index = atomic_fetch_add(&threads_seen, 1) % SHARDS + 1;
        pobj_watch_forks();
    }
    /* Relaxed: the shard's lock publishes the object. */
    atomic_store_explicit(&object->flags, flags | (index - 1) << POBJ_SHARD_SHIFT,
                          memory_order_relaxed);
    struct shard *shard = lock_shard_of(object);
    insert(shard, object, flags & POBJ_LINKED);
    count(shard, object, 1);
    pobj_lock_drop(&shard->lock);
}

static void free_unlisted(pobj_object *object)
{
    /* With no weak references and no registry entry, nothing else can know the address. */
    if (atomic_load(&object->word) == POBJ_WEAK_ONE)
        free(object);
    else
        pobj_weak_release(object);
}

void pobj_unregister(pobj_object *object)
{
    struct shard *shard = lock_shard_of(object);
    bool linked = atomic_load(&object->flags) & POBJ_LINKED, park = linked && shard->walking;
    if (POBJ_UNLIKELY(park)) {
        object->next = shard->parked;
        shard->parked = object;
    } else {
        remove_from(shard, object, linked);
    }
    count(shard, object, (size_t)-1);
    pobj_lock_drop(&shard->lock);
    if (!park)
        free_unlisted(object);
}

POBJ_APART void pobj_link(pobj_object *object)
{
    struct shard *shard = lock_shard_of(object);
    if (!(atomic_fetch_or(&object->flags, POBJ_LINKED) & POBJ_LINKED)) {
        remove_from(shard, object, false);
        insert(shard, object, true);
    }
    pobj_lock_drop(&shard->lock);
}

size_t pobj_live_count(void)
{
    size_t total = 0;
    for (size_t i = 0; i < SHARDS; i++)
        total += atomic_load(&shards[i].counted);
    return total;
}

int pobj_registry_scan(bool (*seize)(pobj_object *), pobj_object ***seized, size_t *found)
{
    size_t capacity = *found = 0;
    *seized = NULL;
    for (struct shard *shard = shards; shard < shards + SHARDS;) {
        pobj_lock_take(&shard->lock);
        size_t needed = *found + shard->length[true] + shard->length[false];
        if (needed > capacity) {
            pobj_lock_drop(&shard->lock);
            capacity = needed + needed / 4 + 64;
            pobj_object **larger = pobj_alloc(capacity * sizeof *larger);
            if (!larger)
                return POBJ_ERR_MEMORY;
            if (*found)
                memcpy(larger, *seized, *found * sizeof *larger);
            free(*seized);
            *seized = larger;
            continue;
        }
        for (int linked = 0; linked < 2; linked++)
            for (pobj_object *object = shard->newest[linked]; object; object = object->older)
                if (seize(object))
                    (*seized)[(*found)++] = object;
        pobj_lock_drop(&shard->lock);
        shard++;
    }
    return POBJ_OK;
}

static void end_walk(struct shard *shard)
{
    pobj_object *batch[UNPARK_BATCH];
    size_t size;
    do {
        pobj_lock_take(&shard->lock);
        shard->walking = false;
        for (size = 0; size < UNPARK_BATCH && shard->parked; shard->parked = shard->parked->next)
            remove_from(shard, batch[size++] = shard->parked, true);
        pobj_lock_drop(&shard->lock);
        for (size_t i = 0; i < size; i++)
            free_unlisted(batch[i]);
    } while (size == UNPARK_BATCH);
}

static size_t shards_in_use(void)
{
    uint32_t threads = atomic_load(&threads_seen);
    return threads < SHARDS ? threads : SHARDS;
}

bool pobj_registry_walk(bool young_only, bool (*see)(pobj_object *))
{
    bool proceed = true;
    for (struct shard *shard = shards; proceed && shard < shards + shards_in_use(); shard++) {
        pobj_lock_take(&shard->lock);
        POBJ_ASSERT(!shard->walking);
        pobj_object *object = shard->newest[true], *end = young_only ? shard->aged : NULL;
        shard->aged = object;
        shard->walking = true;
        pobj_lock_drop(&shard->lock);
        /* Nothing leaves the list now, and a newcomer changes no listed object's `older`. */
        for (; proceed && object != end; object = object->older)
            proceed = see(object);
        end_walk(shard);
    }
    return proceed;
}

size_t pobj_linked_count(void)
{
    size_t total = 0;
    for (struct shard *shard = shards; shard < shards + shards_in_use(); shard++) {
        pobj_lock_take(&shard->lock);
        total += shard->length[true];
        pobj_lock_drop(&shard->lock);
    }
    return total;
}

void pobj_registry_forget_walk(void)
{
    for (size_t i = 0; i < SHARDS; i++)
        shards[i].walking = false;
}

void pobj_registry_lock_all(bool take)
{
    for (size_t i = 0; i < SHARDS; i++)
        (take ? pobj_lock_take : pobj_lock_drop)(&shards[i].lock);
}
