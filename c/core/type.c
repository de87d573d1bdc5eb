/* The process's native types: an add-only, lock-free list, searched by name. */
#include "core.h"

enum { MAX_BASES = 32 };

static _Atomic(pobj_type *) types;

unsigned pobj_api_version(void) { return POBJ_API_VERSION; }

static pobj_type *find_from(pobj_type *type, const char *name)
{
    static pobj_type *const built_in[] = {&pobj_plain_type, &pobj_list_type, &pobj_set_type,
                                          &pobj_storage_type, &pobj_tensor_type};
    for (size_t i = 0; i < sizeof built_in / sizeof *built_in; i++)
        if (strcmp(built_in[i]->name, name) == 0)
            return built_in[i];
    while (type && strcmp(type->name, name) != 0)
        type = type->next;
    return type;
}

const pobj_type *pobj_type_find(const char *name)
{
    return name ? find_from(atomic_load(&types), name) : NULL;
}

const pobj_type *pobj_type_of(const pobj_object *object) { return object ? object->type : NULL; }

pobj_object *pobj_cast(pobj_object *object, const pobj_type *wanted)
{
    for (const pobj_type *type = pobj_type_of(object); type; type = type->base)
        if (type == wanted)
            return object;
    return wanted == &pobj_plain_type ? object : NULL;
}

/* Returns the type that has the name afterwards. */
static pobj_type *insert(pobj_type *type)
{
    pobj_type *head = atomic_load(&types);
    do {
        pobj_type *rival = find_from(head, type->name);
        if (rival)
            return rival;
        type->next = head;
    } while (!atomic_compare_exchange_weak(&types, &head, type));
    return type;
}

void pobj_type_enlist(pobj_type *type) { insert(type); }

/* ---- Checking a description. Each function gives the fault, or NULL. ---- */

/* The bytes that an edge or a member takes up; 0 for any other slot. */
static size_t width(const pobj_slot *slot)
{
    static const uint8_t widths[] = {1, 1, 2, 4, 8, 1, 2, 4, 8, 0, 4, 8};
    if (slot->kind == POBJ_SLOT_MEMBER)
        return (unsigned)slot->dtype < sizeof widths ? widths[slot->dtype] : 0;
    return slot->kind == POBJ_SLOT_EDGE ? sizeof(pobj_field) : 0;
}

static const char *check_attribute(const pobj_type *type, const pobj_slot *slot)
{
    size_t size = width(slot), start = type->base ? type->base->size : POBJ_HEAD_SIZE;
    int allowed = slot->kind == POBJ_SLOT_MEMBER
                      ? POBJ_READONLY
                      : POBJ_EDGE_KINDS | POBJ_READONLY | POBJ_HIDDEN | POBJ_BOXED;
    if (!slot->name)
        return "a field or a member has no name";
    if (!size)
        return "a member must be a bool, an integer, a float or a double";
    if ((slot->flags & ~allowed) ||
        ((slot->flags & POBJ_WEAK_EDGE) && (slot->flags & (POBJ_OWNER_EDGE | POBJ_BOXED))))
        return "a field or a member has flags that do not go together";
    if (slot->offset < start || slot->offset > type->size - size || slot->offset % size)
        return "a field or a member is misaligned, or outside the type's own part of the struct";
    for (const pobj_type *owner = type; owner; owner = owner->base) {
        for (size_t i = 0; i < owner->slot_count && &owner->slots[i] != slot; i++) {
            const pobj_slot *other = &owner->slots[i];
            if (width(other) && strcmp(other->name, slot->name) == 0)
                return "two fields or members have the same name";
            if (other->offset < slot->offset + size && slot->offset < other->offset + width(other))
                return "two fields or members overlap";
        }
    }
    return NULL;
}

static const char *inherit(pobj_type *type, const pobj_type *base)
{
    if (!base || (base->options & POBJ_FINAL))
        return "the base is NULL, or one of the library's own types";
    size_t depth = 0;
    for (const pobj_type *each = base; each; each = each->base)
        depth++;
    if (depth > MAX_BASES)
        return "a type can have at most 32 bases above it";
    if (type->size < base->size)
        return "the struct is smaller than that of its base";
    type->base = base == &pobj_plain_type ? NULL : base;
    type->options |= base->options & POBJ_MADE_IN_C;
    type->flags |= base->flags;
    return NULL;
}

static const char *apply(pobj_type *type, const pobj_slot *slot)
{
    const int both = POBJ_DESTROY_DETACHED | POBJ_DESTROY_ATTACHED;
    switch (slot->kind) {
    case POBJ_SLOT_BASE:
        return inherit(type, slot->data);
    case POBJ_SLOT_MODULE:
        type->module = slot->name;
        return NULL;
    case POBJ_SLOT_OPTIONS:
        type->options |= slot->flags;
        type->flags |= slot->flags & POBJ_DESTROY_ATTACHED ? POBJ_HOSTED : 0;
        return (slot->flags & ~(POBJ_MADE_IN_C | both)) || (slot->flags & both) == both
                   ? "the options are unknown, or do not go together"
                   : NULL;
    case POBJ_SLOT_INIT:
        type->init = (int (*)(pobj_object *))slot->function;
        return NULL;
    case POBJ_SLOT_DESTROY:
        type->destroy = (void (*)(pobj_object *))slot->function;
        return NULL;
    case POBJ_SLOT_DISPOSE:
        type->dispose = (void (*)(pobj_object *))slot->function;
        return NULL;
    case POBJ_SLOT_VISIT:
        type->visit = (void (*)(pobj_object *, pobj_visitor, void *))slot->function;
        type->flags |= POBJ_LINKED;
        return NULL;
    case POBJ_SLOT_EDGE:
        type->flags |= POBJ_LINKED;
        return NULL;
    case POBJ_SLOT_MEMBER:
        return NULL;
    case POBJ_SLOT_METHODS:
    case POBJ_SLOT_GETSETS:
        return slot->data ? NULL : "an array of methods or getsets is NULL";
    default:
        return "a slot is of a kind that this version of pyobjpreserve does not know";
    }
}

static const char *interpret(pobj_type *type)
{
    const char *fault = NULL;
    unsigned seen = 0;
    for (size_t i = 0; !fault && i < type->slot_count; i++) {
        int kind = type->slots[i].kind;
        if ((fault = apply(type, &type->slots[i])) || kind >= POBJ_SLOT_EDGE)
            continue;
        if (seen & 1u << kind)
            fault = "a base, a module, the options or a hook is given twice";
        seen |= 1u << kind;
    }
    for (size_t i = 0; !fault && i < type->slot_count; i++)
        if (type->slots[i].kind == POBJ_SLOT_EDGE || type->slots[i].kind == POBJ_SLOT_MEMBER)
            fault = check_attribute(type, &type->slots[i]);
    return fault;
}

/* ---- Defining ---- */

static bool same_type(const pobj_type *a, const pobj_type *b)
{
    if (a->size != b->size || a->slot_count != b->slot_count || a->init != b->init ||
        a->destroy != b->destroy || a->options != b->options)
        return false;
    for (size_t i = 0; i < a->slot_count; i++) {
        const pobj_slot *x = &a->slots[i], *y = &b->slots[i];
        if (x->kind != y->kind || x->flags != y->flags || x->offset != y->offset ||
            x->dtype != y->dtype || x->data != y->data || x->function != y->function ||
            (width(x) && strcmp(x->name, y->name) != 0))
            return false;
    }
    return true;
}

static size_t text_size(const char *text) { return text ? strlen(text) + 1 : 0; }

static const char *copy_text(char **cursor, const char *text)
{
    const char *copy = text ? memcpy(*cursor, text, text_size(text)) : NULL;
    *cursor += text_size(text);
    return copy;
}

/* One block: the type, its slots, its fields, then their names. */
static pobj_type *copy_type(const pobj_type *draft)
{
    size_t count = draft->slot_count, inherited = draft->base ? draft->base->field_count : 0;
    size_t text = text_size(draft->name) + text_size(draft->module);
    for (size_t i = 0; i < count; i++)
        text += text_size(draft->slots[i].name);
    pobj_type *type = pobj_alloc(sizeof *type + (2 * count + inherited) * sizeof(pobj_slot) + text);
    if (!type)
        return NULL;
    pobj_slot *slots = (pobj_slot *)(type + 1), *fields = slots + count;
    char *cursor = (char *)(fields + count + inherited);
    *type = *draft;
    type->name = copy_text(&cursor, draft->name);
    type->module = copy_text(&cursor, draft->module);
    type->slots = slots;
    type->fields = fields;
    for (; type->field_count < inherited; type->field_count++)
        fields[type->field_count] = draft->base->fields[type->field_count];
    for (size_t i = 0; i < count; i++) {
        slots[i] = draft->slots[i];
        slots[i].name = copy_text(&cursor, slots[i].name);
        if (slots[i].kind == POBJ_SLOT_EDGE)
            fields[type->field_count++] = slots[i];
    }
    return type;
}

static const char *define(pobj_type *draft, const pobj_type **defined)
{
    if (!draft->name || draft->size < POBJ_HEAD_SIZE || draft->size > PTRDIFF_MAX)
        return "a type needs a name, and a struct that begins with a pobj_object";
    while (draft->slots && draft->slots[draft->slot_count].kind != POBJ_SLOT_END)
        draft->slot_count++;
    const char *fault = interpret(draft);
    pobj_type *type = fault ? NULL : copy_type(draft);
    if (!type)
        return fault ? fault : "memory ran out";
    const pobj_type *holder = insert(type);
    if (holder != type) {
        fault = same_type(holder, type) ? NULL : "another type has that name";
        free(type);
    }
    *defined = fault ? NULL : holder;
    return fault;
}

const pobj_type *pobj_type_define(const char *name, size_t size, const pobj_slot *slots,
                                  const char **why)
{
    const pobj_type *type = NULL;
    const char *fault = define(&(pobj_type){.name = name, .size = size, .slots = slots}, &type);
    if (why)
        *why = fault;
    return type;
}

const pobj_type *pobj_type_declare(const pobj_type_spec *spec)
{
    if (!spec)
        return NULL;
    const pobj_slot fixed[] = {POBJ_MODULE(spec->module), POBJ_INIT(spec->init),
                               POBJ_DESTROY(spec->destroy), POBJ_SLOTS_END};
    size_t count = 0;
    while (spec->fields && spec->fields[count].name)
        count++;
    pobj_slot *slots = pobj_alloc(count * sizeof *slots + sizeof fixed);
    if (!slots)
        return NULL;
    for (size_t i = 0; i < count; i++) {
        const pobj_field_spec *field = &spec->fields[i];
        int flags = (field->weak ? POBJ_WEAK_EDGE : 0) | (field->readonly ? POBJ_READONLY : 0);
        slots[i] = (pobj_slot){POBJ_SLOT_EDGE, flags, field->name, field->offset, 0, NULL, NULL};
    }
    memcpy(slots + count, fixed, sizeof fixed);
    const pobj_type *type = pobj_type_define(spec->name, spec->size, slots, NULL);
    free(slots);
    return type;
}
