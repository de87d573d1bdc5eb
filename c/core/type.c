/* The process's native types: an add-only, lock-free list, searched by name. */
#include "core.h"

static _Atomic(pobj_type *) types;

static pobj_type *find_from(pobj_type *type, const char *name)
{
    while (type && strcmp(type->spec.name, name) != 0)
        type = type->next;
    return type;
}

const pobj_type *pobj_type_find(const char *name)
{
    return name ? find_from(atomic_load(&types), name) : NULL;
}

const pobj_type *pobj_type_of(const pobj_object *object) { return object ? object->type : NULL; }

/* Returns the type that has the name afterwards. */
static pobj_type *insert(pobj_type *type)
{
    pobj_type *head = atomic_load(&types);
    do {
        pobj_type *rival = find_from(head, type->spec.name);
        if (rival)
            return rival;
        type->next = head;
    } while (!atomic_compare_exchange_weak(&types, &head, type));
    return type;
}

void pobj_type_enlist(pobj_type *type) { insert(type); }

static bool fields_are_valid(const pobj_type_spec *spec, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        const pobj_field_spec *field = &spec->fields[i];
        if (field->offset < sizeof(pobj_object) || field->offset % _Alignof(pobj_field) ||
            field->offset > spec->size - sizeof(pobj_field))
            return false;
        for (size_t j = 0; j < i; j++)
            if (spec->fields[j].offset == field->offset ||
                strcmp(spec->fields[j].name, field->name) == 0)
                return false;
    }
    return true;
}

static bool same_type(const pobj_type *a, const pobj_type *b)
{
    if (a->spec.size != b->spec.size || a->spec.init != b->spec.init || a->visit != b->visit ||
        a->spec.destroy != b->spec.destroy || a->field_count != b->field_count)
        return false;
    for (size_t i = 0; i < a->field_count; i++) {
        const pobj_field_spec *x = &a->spec.fields[i], *y = &b->spec.fields[i];
        if (x->offset != y->offset || !x->weak != !y->weak || !x->readonly != !y->readonly ||
            strcmp(x->name, y->name) != 0)
            return false;
    }
    return true;
}

static const char *copy_text(char **cursor, const char *text)
{
    size_t size = strlen(text) + 1;
    const char *copy = memcpy(*cursor, text, size);
    *cursor += size;
    return copy;
}

const pobj_type *pobj_type_declare(const pobj_type_spec *spec)
{
    if (!spec || !spec->name || spec->size < sizeof(pobj_object))
        return NULL;
    size_t count = 0, text = strlen(spec->name) + 1 + (spec->module ? strlen(spec->module) + 1 : 0);
    for (; spec->fields && spec->fields[count].name; count++)
        text += strlen(spec->fields[count].name) + 1;
    if (!fields_are_valid(spec, count))
        return NULL;

    /* One block: the type, its fields, then their names. */
    pobj_type *type = pobj_alloc(sizeof *type + count * sizeof(pobj_field_spec) + text);
    if (!type)
        return NULL;
    pobj_field_spec *fields = (pobj_field_spec *)(type + 1);
    char *cursor = (char *)(fields + count);
    *type = (pobj_type){.spec = *spec, .field_count = count};
    type->spec.fields = fields;
    type->spec.name = copy_text(&cursor, spec->name);
    type->spec.module = spec->module ? copy_text(&cursor, spec->module) : NULL;
    for (size_t i = 0; i < count; i++) {
        fields[i] = spec->fields[i];
        fields[i].name = copy_text(&cursor, spec->fields[i].name);
    }

    pobj_type *holder = insert(type);
    if (holder != type) {
        holder = same_type(holder, type) ? holder : NULL;
        free(type);
    }
    return holder;
}
