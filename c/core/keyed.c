/* Fields that are declared in Python. An object's first one lies in its head, with the key among
 * the flags. From the second on, the head points to a small open-addressed table instead.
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

/* No edge has both of these bits. */
#define TABLE_TAG ((uintptr_t)POBJ_EDGE_KINDS)

static struct pobj_keyed *table_of(const pobj_object *owner)
{
    uintptr_t bits = owner->first_keyed.private_;
    return (bits & TABLE_TAG) == TABLE_TAG ? (struct pobj_keyed *)(bits - TABLE_TAG) : NULL;
}

static uint64_t first_key(const pobj_object *owner)
{
    return atomic_load(&owner->flags) >> POBJ_KEY_SHIFT;
}

pobj_field *pobj_keyed_find(pobj_object *owner, uint64_t key)
{
    POBJ_ASSERT_LOCKED(owner->lock);
    struct pobj_keyed *table = table_of(owner);
    if (!table)
        return first_key(owner) == key ? &owner->first_keyed : NULL;
    struct entry *entry = probe(table, key);
    return entry->key ? &entry->field : NULL;
}

static bool make_room(pobj_object *owner)
{
    struct pobj_keyed *old = table_of(owner);
    if (old && (old->used + 1) * 4 <= old->capacity * 3)
        return true;
    size_t capacity = old ? old->capacity * 2 : 4;
    struct pobj_keyed *table = pobj_alloc(sizeof *table + capacity * sizeof(struct entry));
    if (!table)
        return false;
    table->capacity = capacity;
    table->used = old ? old->used : first_key(owner) != 0;
    memset(table->entries, 0, capacity * sizeof(struct entry));
    if (!old && first_key(owner))
        *probe(table, first_key(owner)) = (struct entry){first_key(owner), owner->first_keyed};
    for (size_t i = 0; old && i < old->capacity; i++)
        if (old->entries[i].key)
            *probe(table, old->entries[i].key) = old->entries[i];
    POBJ_FORK_ORDER();
    owner->first_keyed.private_ = (uintptr_t)table + TABLE_TAG;
    POBJ_FORK_ORDER();
    free(old);
    return true;
}

/* An empty field for a new key, or NULL if memory ran out. */
static POBJ_APART pobj_field *add_field(pobj_object *owner, uint64_t key)
{
    if (!first_key(owner) && !table_of(owner) && key <= UINT32_MAX >> POBJ_KEY_SHIFT) {
        atomic_fetch_or(&owner->flags, (uint32_t)key << POBJ_KEY_SHIFT);
        return &owner->first_keyed;
    }
    if (!make_room(owner))
        return NULL;
    struct entry *entry = probe(table_of(owner), key);
    table_of(owner)->used++;
    entry->key = key;
    return &entry->field;
}

int pobj_keyed_store(pobj_object *owner, uint64_t key, pobj_object *value, bool weak)
{
    if (value && !(atomic_load(&owner->flags) & POBJ_LINKED))
        pobj_link(owner);
    pobj_field edge = pobj_edge_new(value, weak);
    pobj_lock_take(&owner->lock);
    pobj_field *field = pobj_keyed_find(owner, key);
    if (!field && value)
        field = add_field(owner, key);
    if (field)
        edge = pobj_edge_swap(field, edge);
    pobj_lock_drop(&owner->lock);
    pobj_edge_drop(edge);
    return field || !value ? POBJ_OK : POBJ_ERR_MEMORY;
}

void pobj_keyed_visit(pobj_object *owner, pobj_visitor visitor, void *arg)
{
    struct pobj_keyed *table = table_of(owner);
    if (!table)
        visitor(&owner->first_keyed, pobj_keyed_label, (int64_t)first_key(owner), arg);
    for (size_t i = 0; table && i < table->capacity; i++)
        if (table->entries[i].key)
            visitor(&table->entries[i].field, pobj_keyed_label, (int64_t)table->entries[i].key,
                    arg);
}

void pobj_keyed_dispose(pobj_object *owner)
{
    if (table_of(owner))
        free(table_of(owner));
}
