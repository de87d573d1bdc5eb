/* A list of strong edges, under the list's own lock.
 *
 * The items are slots[start..end), so both ends pop in constant time. A slot is emptied before its
 * item moves: a fork in the middle of a pop can leave the child a hole, never an item twice.
 *
 * A list that has been searched also has a lookup: hash chains of the slots that each address was
 * put in. Entries are never removed, so a search checks the slot. A lookup that is full, or whose
 * block is replaced, is dropped, and the next search makes another. */
#include "core.h"

typedef struct {
    size_t start, end, capacity;
    pobj_field slots[];
} block;

typedef struct {
    size_t used, capacity; /* a power of two. Entry 0 stands for the end of a chain. */
    struct {
        size_t slot, next;
        size_t first; /* of the chain whose hash is this entry's number */
    } entries[];
} lookup;

typedef struct {
    pobj_held held;
    block *items;
    lookup *lookup;
} list_object;

static size_t length(const block *items) { return items ? items->end - items->start : 0; }

static void visit_items(pobj_object *object, pobj_visitor visitor, void *arg)
{
    block *items = ((list_object *)object)->items;
    for (size_t i = 0; i < length(items); i++)
        visitor(&items->slots[items->start + i], "", (int64_t)i, arg);
}

static void free_items(pobj_object *object)
{
    pobj_forget_holders((pobj_held *)object);
    free(((list_object *)object)->items);
    free(((list_object *)object)->lookup);
}

pobj_type pobj_list_type = {
    .name = "pyobjpreserve.RefList",
    .size = sizeof(list_object),
    .options = POBJ_FINAL | POBJ_CONTAINER,
    .flags = POBJ_LINKED,
    .visit = visit_items,
    .dispose = free_items,
};

/* NULL, with nothing locked, if this is not a list. */
static list_object *lock_list(pobj_object *object)
{
    if (pobj_type_of(object) != &pobj_list_type)
        return NULL;
    pobj_lock_take(&object->lock);
    return (list_object *)object;
}

static block *new_block(size_t capacity, size_t used)
{
    block *items = pobj_alloc(sizeof *items + capacity * sizeof(pobj_field));
    if (items)
        *items = (block){.end = used, .capacity = capacity};
    return items;
}

static pobj_field *slot_at(block *items, ptrdiff_t index)
{
    size_t position = (size_t)index + (index < 0 ? length(items) : 0);
    return position < length(items) ? &items->slots[items->start + position] : NULL;
}

static void drop_lookup(list_object *list)
{
    lookup *old = list->lookup;
    list->lookup = NULL;
    POBJ_FORK_ORDER();
    free(old);
}

static size_t *chain_of(lookup *table, const pobj_object *item)
{
    return &table->entries[pobj_hash_address(item) & (table->capacity - 1)].first;
}

static void enter(lookup *table, const pobj_object *item, size_t slot)
{
    size_t entry = ++table->used, *chain = chain_of(table, item);
    table->entries[entry].slot = slot;
    table->entries[entry].next = *chain;
    POBJ_FORK_ORDER();
    *chain = entry;
}

/* Call before an item is put in a slot. */
static void announce(list_object *list, const pobj_object *item, pobj_field *slot)
{
    if (list->lookup && list->lookup->used + 1 < list->lookup->capacity)
        enter(list->lookup, item, (size_t)(slot - list->items->slots));
    else if (list->lookup)
        drop_lookup(list);
}

static lookup *new_lookup(block *items)
{
    size_t capacity = 4;
    while (capacity < 2 * length(items))
        capacity *= 2;
    lookup *table = pobj_alloc_zeroed(1, sizeof *table + capacity * sizeof *table->entries);
    if (!table)
        return NULL;
    table->capacity = capacity;
    for (size_t i = 0; i < length(items); i++)
        enter(table, pobj_target(items->slots[items->start + i]), items->start + i);
    POBJ_FORK_ORDER();
    return table;
}

static bool make_room(list_object *list)
{
    POBJ_ASSERT_LOCKED(list->held.head.lock);
    block *old = list->items;
    if (old && old->end < old->capacity)
        return true;
    block *items = new_block(2 * length(old) + 4, length(old));
    if (!items)
        return false;
    if (old)
        memcpy(items->slots, old->slots + old->start, length(old) * sizeof(pobj_field));
    drop_lookup(list);
    list->items = items;
    POBJ_FORK_ORDER();
    free(old);
    return true;
}

pobj_object *pobj_list_new(void) { return pobj_new(&pobj_list_type); }

int pobj_list_append(pobj_object *object, pobj_object *item)
{
    if (!item || pobj_type_of(object) != &pobj_list_type)
        return POBJ_ERR_TYPE;
    pobj_field edge = pobj_edge_new(item, POBJ_STRONG_EDGE);
    list_object *list = lock_list(object);
    bool fits = make_room(list);
    if (fits) {
        announce(list, item, &list->items->slots[list->items->end]);
        list->items->slots[list->items->end] = edge;
        POBJ_FORK_ORDER();
        list->items->end++;
    }
    pobj_lock_drop(&object->lock);
    if (!fits)
        pobj_edge_drop(edge);
    return fits ? POBJ_OK : POBJ_ERR_MEMORY;
}

ptrdiff_t pobj_list_size(pobj_object *object)
{
    list_object *list = lock_list(object);
    if (!list)
        return POBJ_ERR_TYPE;
    size_t size = length(list->items);
    pobj_lock_drop(&object->lock);
    return (ptrdiff_t)size;
}

pobj_object *pobj_list_get(pobj_object *object, ptrdiff_t index)
{
    list_object *list = lock_list(object);
    if (!list)
        return NULL;
    pobj_field *slot = slot_at(list->items, index);
    pobj_object *item = slot ? pobj_target(pobj_edge_copy(*slot)) : NULL;
    pobj_lock_drop(&object->lock);
    return item;
}

int pobj_list_set(pobj_object *object, ptrdiff_t index, pobj_object *item)
{
    if (!item || pobj_type_of(object) != &pobj_list_type)
        return POBJ_ERR_TYPE;
    pobj_field edge = pobj_edge_new(item, POBJ_STRONG_EDGE);
    list_object *list = lock_list(object);
    pobj_field *slot = slot_at(list->items, index);
    if (slot) {
        announce(list, item, slot);
        edge = pobj_edge_swap(slot, edge);
    }
    pobj_lock_drop(&object->lock);
    pobj_edge_drop(edge);
    return slot ? POBJ_OK : POBJ_ERR_INDEX;
}

static void close_gap(list_object *list, pobj_field *gap)
{
    block *items = list->items;
    if (gap == &items->slots[items->start]) {
        items->start++;
        return;
    }
    for (; gap + 1 < &items->slots[items->end]; gap++) {
        pobj_field moved = gap[1];
        announce(list, pobj_target(moved), gap);
        gap[1] = pobj_edge_of(NULL);
        POBJ_FORK_ORDER();
        *gap = moved;
    }
    items->end--;
}

pobj_object *pobj_list_pop(pobj_object *object, ptrdiff_t index)
{
    list_object *list = lock_list(object);
    if (!list)
        return NULL;
    pobj_object *item = NULL;
    pobj_field *slot = slot_at(list->items, index);
    if (slot) {
        item = pobj_target(pobj_edge_swap(slot, pobj_edge_of(NULL)));
        close_gap(list, slot);
    }
    pobj_lock_drop(&object->lock);
    return item;
}

int pobj_list_assign(pobj_object *object, pobj_object *const *sources, size_t count)
{
    if (pobj_type_of(object) != &pobj_list_type)
        return POBJ_ERR_TYPE;
    block *items = count ? new_block(count, count) : NULL;
    if (count && !items)
        return POBJ_ERR_MEMORY;
    for (size_t i = 0; i < count; i++)
        items->slots[i] = pobj_edge_new(sources[i], POBJ_STRONG_EDGE);
    list_object *list = lock_list(object);
    block *old = list->items;
    drop_lookup(list);
    list->items = items;
    for (size_t i = 0; i < length(old); i++)
        pobj_edge_leaves(old->slots[old->start + i]);
    pobj_lock_drop(&object->lock);
    for (size_t i = 0; i < length(old); i++)
        pobj_edge_drop(old->slots[old->start + i]);
    free(old);
    return POBJ_OK;
}

int pobj_list_clear(pobj_object *object) { return pobj_list_assign(object, NULL, 0); }

int pobj_list_contains(pobj_object *object, const pobj_object *item)
{
    list_object *list = lock_list(object);
    if (!list->lookup)
        list->lookup = new_lookup(list->items);
    lookup *table = list->lookup;
    size_t entry = table ? *chain_of(table, item) : 0;
    while (entry && pobj_target(list->items->slots[table->entries[entry].slot]) != item)
        entry = table->entries[entry].next;
    pobj_lock_drop(&object->lock);
    return table ? entry != 0 : POBJ_ERR_MEMORY;
}

pobj_object **pobj_list_items(pobj_object *object, size_t *count)
{
    block *items = lock_list(object)->items;
    pobj_object **copy = pobj_alloc((length(items) + 1) * sizeof *copy);
    *count = 0;
    for (size_t i = 0; copy && i < length(items); i++)
        if ((copy[*count] = pobj_target(pobj_edge_copy(items->slots[items->start + i]))))
            ++*count;
    pobj_lock_drop(&object->lock);
    return copy;
}
