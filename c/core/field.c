/* Edges between objects.
 *
 * The owner's lock covers reading a field and counting the reference that was read. The field's own
 * reference makes that increment at least 2->3 on a wrapped object, so it never pins. Whatever can
 * run other code (a first retain, a release, an upgrade) happens outside the lock. */
#include "core.h"

pobj_field pobj_edge_new(pobj_object *value, int kind)
{
    if (kind & POBJ_WEAK_EDGE)
        pobj_weak_retain(value);
    else
        pobj_retain(value);
    return (pobj_field){(uintptr_t)value | (uintptr_t)(kind & POBJ_EDGE_KINDS)};
}

pobj_field pobj_edge_adopt(pobj_object *owned) { return pobj_edge_of(owned); }

pobj_object *pobj_edge_target(pobj_field edge) { return pobj_target(edge); }

void pobj_edge_drop(pobj_field edge)
{
    if (pobj_is_weak(edge))
        pobj_weak_release(pobj_target(edge));
    else
        pobj_release(pobj_target(edge));
}

pobj_field pobj_edge_copy(pobj_field edge)
{
    pobj_object *target = pobj_target(edge);
    if (target && pobj_is_weak(edge))
        pobj_weak_copy(target);
    else
        pobj_retain(target);
    return (pobj_field){edge.private_ & ~(uintptr_t)POBJ_COUNTED_EDGE};
}

pobj_field pobj_edge_swap(pobj_field *field, pobj_field edge)
{
    pobj_field old = *field;
    *field = edge;
    return pobj_edge_leaves(old);
}

pobj_object *pobj_edge_open(pobj_field edge)
{
    if (!pobj_is_weak(edge))
        return pobj_target(edge);
    pobj_object *object = pobj_upgrade(pobj_target(edge));
    pobj_edge_drop(edge);
    return object;
}

pobj_object *pobj_field_load(pobj_object *owner, pobj_field *field)
{
    pobj_lock_take(&owner->lock);
    pobj_field edge = *field;
    POBJ_PAUSE("load: read");
    pobj_edge_copy(edge);
    pobj_lock_drop(&owner->lock);
    return pobj_edge_open(edge);
}

static int declared_kind(const pobj_object *owner, const pobj_field *field)
{
    size_t offset = (size_t)((const char *)field - (const char *)owner);
    for (size_t i = 0; i < owner->type->field_count; i++)
        if (owner->type->fields[i].offset == offset)
            return owner->type->fields[i].flags;
    pobj_fatal("store to a field that the object's type does not declare", owner);
}

static pobj_field replace(pobj_object *owner, pobj_field *field, pobj_object *value)
{
    pobj_field edge = pobj_edge_new(value, declared_kind(owner, field));
    pobj_lock_take(&owner->lock);
    edge = pobj_edge_swap(field, edge);
    pobj_lock_drop(&owner->lock);
    return edge;
}

void pobj_field_store(pobj_object *owner, pobj_field *field, pobj_object *value)
{
    pobj_edge_drop(replace(owner, field, value));
}

pobj_object *pobj_field_exchange(pobj_object *owner, pobj_field *field, pobj_object *value)
{
    return pobj_edge_open(replace(owner, field, value));
}

/* Whether the edge is weak and every load of it from now on gives NULL. */
static bool has_lapsed(pobj_field edge)
{
    pobj_object *target = pobj_target(edge);
    return target && pobj_is_weak(edge) &&
           (!POBJ_STRONG(atomic_load(&target->word)) ||
            (atomic_load(&target->flags) & POBJ_CONDEMNED));
}

int pobj_field_compare_exchange(pobj_object *owner, pobj_field *field, pobj_object *expected,
                                pobj_object *value)
{
    pobj_field edge = pobj_edge_new(value, declared_kind(owner, field));
    pobj_lock_take(&owner->lock);
    bool matches = pobj_target(*field) == expected || (!expected && has_lapsed(*field));
    if (matches)
        edge = pobj_edge_swap(field, edge);
    pobj_lock_drop(&owner->lock);
    pobj_edge_drop(edge);
    return matches;
}
