/* A module built against version 1 of the headers. It calls every entry of that table. */
#include <Python.h>
#include <pyobjpreserve.h>

#define CHECK(condition)                                                                           \
    if (!(condition))                                                                              \
    return PyErr_Format(PyExc_AssertionError, "line %d: %s", __LINE__, #condition)

typedef struct {
    pobj_object head;
    pobj_field strong, weak;
    int mark, *destroyed;
} thing;

static int init(pobj_object *self) { return ((thing *)self)->mark = 7, 0; }
static void destroy(pobj_object *self) { ++*((thing *)self)->destroyed; }
static void count_call(void *data, void *calls) { (void)data, ++*(int *)calls; }

static PyObject *use_everything(PyObject *module, PyObject *wrapper)
{
    (void)module;
    static const pobj_field_spec fields[] = {POBJ_FIELD(thing, strong),
                                             POBJ_WEAK_FIELD(thing, weak), POBJ_FIELDS_END};
    const pobj_type *type =
        pobj_type_declare(&(pobj_type_spec){"old.Thing", sizeof(thing), fields, init, destroy, 0});
    CHECK(type && pobj_type_find("old.Thing") == type);
    pobj_object *owner = pobj_new(type), *item = pobj_unwrap(wrapper), *list = pobj_list_new();
    thing *self = (thing *)owner;
    int destroyed = 0, deleted = 0;
    self->destroyed = &destroyed;
    CHECK(self->mark == 7 && pobj_type_of(owner) == type && pobj_live_count() >= 3);

    pobj_retain(owner);
    pobj_weak_retain(owner);
    CHECK(pobj_word(owner) == ((uint64_t)2 << 32 | 2) && pobj_upgrade(owner) == owner);
    pobj_release(owner);
    pobj_release(owner);

    pobj_field_store(owner, &self->weak, list);
    CHECK(pobj_word(list) == ((uint64_t)2 << 32 | 1));
    CHECK(pobj_field_compare_exchange(owner, &self->strong, NULL, list));
    CHECK(pobj_field_exchange(owner, &self->strong, item) == list);
    pobj_release(list);
    CHECK(pobj_field_load(owner, &self->strong) == item);
    pobj_release(item);

    CHECK(pobj_list_append(list, owner) == POBJ_OK && pobj_list_append(list, owner) == POBJ_OK);
    CHECK(pobj_list_append(owner, list) == POBJ_ERR_TYPE);
    CHECK(pobj_list_set(list, 2, item) == POBJ_ERR_INDEX && pobj_list_set(list, 1, item) == 0);
    CHECK(pobj_list_get(list, 1) == item && pobj_list_pop(list, -1) == item);
    pobj_release(item);
    pobj_release(item);
    CHECK(pobj_list_size(list) == 1 && pobj_list_clear(list) == 0 && pobj_list_size(list) == 0);
    pobj_release(list);
    pobj_release(owner);
    CHECK(destroyed == 1 && !pobj_upgrade(owner));
    pobj_weak_release(owner);

    int16_t data[7];
    pobj_object *storage = pobj_storage_new(data, sizeof data, count_call, &deleted);
    CHECK(pobj_storage_data(storage) == data && pobj_storage_size(storage) == sizeof data);
    pobj_object *tensor = pobj_tensor_new(storage, POBJ_INT16, 2, (int64_t[]){2, 3}, NULL, 2);
    pobj_tensor_view view;
    CHECK(pobj_tensor_read(tensor, &view) == POBJ_OK && view.storage == storage);
    CHECK(view.data == data + 1 && view.dtype == POBJ_INT16 && !view.readonly && view.ndim == 2);
    CHECK(view.shape[1] == 3 && view.strides[0] == 6 && view.strides[1] == 2);
    pobj_release(view.storage);
    pobj_release(tensor);
    pobj_release(storage);
    CHECK(deleted == 1);

    PyObject *same = pobj_wrap(item);
    pobj_release(item);
    return same;
}

static int exec_module(PyObject *module) { return (void)module, pobj_import(); }

static PyMethodDef functions[] = {{"use_everything", use_everything, METH_O, NULL}, {0}};
static PyModuleDef_Slot slots[] = {
    {Py_mod_exec, exec_module}, {Py_mod_gil, Py_MOD_GIL_NOT_USED}, {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "old_module",
                                 .m_methods = functions, .m_slots = slots};

PyMODINIT_FUNC PyInit_old_module(void) { return PyModuleDef_Init(&definition); }
