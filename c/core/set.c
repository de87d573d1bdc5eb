/* A set of strong edges by identity, under the set's own lock.
 *
 * It is an open-addressed table of the edges themselves. A slot that was never used is zero, and
 * one whose item has gone is an empty weak edge, which a search steps over. A table is replaced
 * whole, so a fork in the middle of a change leaves the child at worst a wrong count. */
#include "core.h"

typedef struct {
    size_t size, used; /* items, and slots that are not zero */
    size_t capacity;   /* a power of two, and more than used */
    pobj_field slots[];
} table;

typedef struct {
    pobj_held held;
    table *items;
} set_object;

static void visit_items(pobj_object *object, pobj_visitor visitor, void *arg)
{
    table *items = ((set_object *)object)->items;
    for (size_t i = 0; items && i < items->capacity; i++)
        if (pobj_target(items->slots[i]))
            visitor(&items->slots[i], "{...}", -1, arg);
}

static void free_table(pobj_object *object)
{
    pobj_forget_holders((pobj_held *)object);
    free(((set_object *)object)->items);
}

pobj_type pobj_set_type = {
    .name = "pyobjpreserve.RefSet",
    .size = sizeof(set_object),
    .options = POBJ_FINAL | POBJ_CONTAINER,
    .flags = POBJ_LINKED,
    .visit = visit_items,
    .dispose = free_table,
};

static set_object *as_set(pobj_object *object)
{
    return pobj_type_of(object) == &pobj_set_type ? (set_object *)object : NULL;
}

/* The item's slot, or else the free one in which it would go. */
static pobj_field *probe(table *items, const pobj_object *item)
{
    pobj_field *vacant = NULL;
    for (size_t i = pobj_hash_address(item);; i++) {
        pobj_field *slot = &items->slots[i & (items->capacity - 1)];
        if (pobj_target(*slot) == item)
            return slot;
        if (!vacant && !pobj_target(*slot))
            vacant = slot;
        if (!slot->private_)
            return vacant;
    }
}

/* Takes the edge over and returns true, unless its target is there already. There must be room. */
static bool put(table *items, pobj_field edge)
{
    pobj_field *slot = probe(items, pobj_target(edge));
    if (pobj_target(*slot))
        return false;
    items->used += !slot->private_;
    items->size++;
    POBJ_FORK_ORDER();
    *slot = edge;
    return true;
}

static table *new_table(size_t room)
{
    size_t capacity = 4;
    while (capacity < 2 * room)
        capacity *= 2;
    table *items = pobj_alloc_zeroed(1, sizeof *items + capacity * sizeof(pobj_field));
    if (items)
        items->capacity = capacity;
    return items;
}

static bool rehash(set_object *set)
{
    POBJ_ASSERT_LOCKED(set->held.head.lock);
    table *old = set->items, *items = new_table(old ? old->size + 1 : 1);
    if (!items)
        return false;
    for (size_t i = 0; old && i < old->capacity; i++)
        if (pobj_target(old->slots[i]))
            put(items, old->slots[i]);
    POBJ_FORK_ORDER();
    set->items = items;
    POBJ_FORK_ORDER();
    free(old);
    return true;
}

pobj_object *pobj_set_new(void) { return pobj_new(&pobj_set_type); }

int pobj_set_add(pobj_object *object, pobj_object *item)
{
    set_object *set = as_set(object);
    if (!set || !item)
        return POBJ_ERR_TYPE;
    pobj_field edge = pobj_edge_new(item, POBJ_STRONG_EDGE);
    pobj_lock_take(&object->lock);
    bool fits =
        (set->items && (set->items->used + 1) * 4 <= set->items->capacity * 3) || rehash(set);
    bool added = fits && put(set->items, edge);
    pobj_lock_drop(&object->lock);
    if (!added)
        pobj_edge_drop(edge);
    return fits ? added : POBJ_ERR_MEMORY;
}

int pobj_set_discard(pobj_object *object, pobj_object *item)
{
    set_object *set = as_set(object);
    if (!set || !item)
        return POBJ_ERR_TYPE;
    pobj_lock_take(&object->lock);
    pobj_field *slot = set->items ? probe(set->items, item) : NULL;
    bool found = slot && pobj_target(*slot);
    if (found) {
        pobj_edge_swap(slot, (pobj_field){POBJ_WEAK_EDGE});
        POBJ_FORK_ORDER();
        /* Shrinking keeps a visit as cheap as the set is small. It may fail. */
        if (--set->items->size * 8 + 32 < set->items->capacity)
            rehash(set);
    }
    pobj_lock_drop(&object->lock);
    if (found)
        pobj_release(item);
    return found;
}

int pobj_set_contains(pobj_object *object, pobj_object *item)
{
    set_object *set = as_set(object);
    if (!set || !item)
        return POBJ_ERR_TYPE;
    pobj_lock_take(&object->lock);
    bool found = set->items && pobj_target(*probe(set->items, item));
    pobj_lock_drop(&object->lock);
    return found;
}

ptrdiff_t pobj_set_size(pobj_object *object)
{
    set_object *set = as_set(object);
    if (!set)
        return POBJ_ERR_TYPE;
    pobj_lock_take(&object->lock);
    size_t size = set->items ? set->items->size : 0;
    pobj_lock_drop(&object->lock);
    return (ptrdiff_t)size;
}

int pobj_set_assign(pobj_object *object, pobj_object *const *sources, size_t count)
{
    set_object *set = as_set(object);
    if (!set)
        return POBJ_ERR_TYPE;
    table *items = count ? new_table(count) : NULL;
    if (count && !items)
        return POBJ_ERR_MEMORY;
    for (size_t i = 0; i < count; i++)
        if (put(items, pobj_edge_of(sources[i])))
            pobj_retain(sources[i]);
    pobj_lock_take(&object->lock);
    table *old = set->items;
    set->items = items;
    for (size_t i = 0; old && i < old->capacity; i++)
        pobj_edge_leaves(old->slots[i]);
    pobj_lock_drop(&object->lock);
    for (size_t i = 0; old && i < old->capacity; i++)
        pobj_edge_drop(old->slots[i]);
    free(old);
    return POBJ_OK;
}

int pobj_set_clear(pobj_object *object) { return pobj_set_assign(object, NULL, 0); }

pobj_object **pobj_set_snapshot(pobj_object *object, size_t *count)
{
    pobj_lock_take(&object->lock);
    table *items = as_set(object)->items;
    pobj_object **copy = pobj_alloc(((items ? items->size : 0) + 1) * sizeof *copy);
    *count = 0;
    for (size_t i = 0; copy && items && i < items->capacity; i++)
        if (pobj_target(items->slots[i]))
            copy[(*count)++] = pobj_target(pobj_edge_copy(items->slots[i]));
    pobj_lock_drop(&object->lock);
    return copy;
}

pobj_object *pobj_set_items(pobj_object *object)
{
    size_t count;
    pobj_object **items = as_set(object) ? pobj_set_snapshot(object, &count) : NULL;
    if (!items)
        return NULL;
    pobj_object *list = pobj_list_new();
    if (list && pobj_list_assign(list, items, count) != POBJ_OK) {
        pobj_release(list);
        list = NULL;
    }
    while (count)
        pobj_release(items[--count]);
    free(items);
    return list;
}
