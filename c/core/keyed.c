/* Fields that are declared in Python, in a small open-addressed table for each object.
 *
 * A key stands for one declaration, so mixins, late additions and __class__ assignment need no
 * agreed layout. Keys are handed out in sequence, which spreads one class's fields without a hash.
 * An entry goes only with the whole table. */
#include "core.h"

const char pobj_keyed_label[] = "keyed";

struct pobj_keyed {
    size_t capacity, used; /* capacity is a power of two, and more than used */
    struct entry {
        uint64_t key;
        pobj_field field;
    } entries[];
};

/* The key's entry, or the empty one where it would go. */
static struct entry *probe(struct pobj_keyed *table, uint64_t key)
{
    size_t mask = table->capacity - 1, i = key & mask;
    /* Growing steps, so that two runs of consecutive keys do not pile up. */
    for (size_t step = 1; table->entries[i].key != key && table->entries[i].key; step++)
        i = (i + step) & mask;
    return &table->entries[i];
}

pobj_field *pobj_keyed_find(pobj_object *owner, uint64_t key)
{
    struct entry *entry = owner->keyed ? probe(owner->keyed, key) : NULL;
    return entry && entry->key ? &entry->field : NULL;
}

static POBJ_APART bool make_room(pobj_object *owner)
{
    struct pobj_keyed *old = owner->keyed;
    if (old && (old->used + 1) * 4 <= old->capacity * 3)
        return true;
    size_t capacity = old ? old->capacity * 2 : 4;
    struct pobj_keyed *table = pobj_alloc(sizeof *table + capacity * sizeof(struct entry));
    if (!table)
        return false;
    table->capacity = capacity;
    table->used = old ? old->used : 0;
    memset(table->entries, 0, capacity * sizeof(struct entry));
    for (size_t i = 0; old && i < old->capacity; i++)
        if (old->entries[i].key)
            *probe(table, old->entries[i].key) = old->entries[i];
    POBJ_FORK_ORDER();
    owner->keyed = table;
    POBJ_FORK_ORDER();
    free(old);
    return true;
}

int pobj_keyed_store(pobj_object *owner, uint64_t key, pobj_object *value, bool weak)
{
    if (value && !(atomic_load(&owner->flags) & POBJ_LINKED))
        pobj_link(owner);
    pobj_field edge = pobj_edge_new(value, weak);
    pobj_lock_take(&owner->lock);
    pobj_field *field = pobj_keyed_find(owner, key);
    if (!field && value && make_room(owner)) {
        struct entry *entry = probe(owner->keyed, key);
        owner->keyed->used++;
        entry->key = key;
        field = &entry->field;
    }
    if (field)
        edge = pobj_edge_swap(field, edge);
    pobj_lock_drop(&owner->lock);
    pobj_edge_drop(edge);
    return field || !value ? POBJ_OK : POBJ_ERR_MEMORY;
}

void pobj_keyed_visit(pobj_object *owner, pobj_visitor visitor, void *arg)
{
    struct pobj_keyed *table = owner->keyed;
    for (size_t i = 0; i < table->capacity; i++)
        if (table->entries[i].key)
            visitor(&table->entries[i].field, pobj_keyed_label, (int64_t)table->entries[i].key,
                    arg);
}

void pobj_keyed_clear(pobj_object *owner)
{
    pobj_lock_take(&owner->lock);
    struct pobj_keyed *table = owner->keyed;
    owner->keyed = NULL;
    pobj_lock_drop(&owner->lock);
    for (size_t i = 0; table && i < table->capacity; i++)
        pobj_edge_drop(table->entries[i].field);
    free(table);
}
