/* A module on version 2 of the C API. A Row has edges in an array behind its struct; a Body has one
 * of each kind of attribute; a Ball is a Body. */
#include <Python.h>
#include <pthread.h>
#include <pyobjpreserve.h>

#define CHECK(condition)                                                                           \
    if (!(condition))                                                                              \
    return PyErr_Format(PyExc_AssertionError, "line %d: %s", __LINE__, #condition)

typedef struct {
    pobj_object head;
    size_t count;
    pobj_field cells[];
} Row;

typedef struct {
    pobj_object head;
    pobj_field world, other, secret, callback;
    double mass;
    int8_t level;
    uint8_t awake;
    uint32_t serial;
} Body;

typedef struct {
    Body body;
    float radius;
} Ball;

static const pobj_type *row_type, *body_type, *ball_type, *guarded_type, *hosted_type;
static pthread_mutex_t library_mutex = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local char events[64]; /* a letter for each hook that has run on this thread */

static void note(char event)
{
    if (strlen(events) + 1 < sizeof events)
        strncat(events, &event, 1);
}

static PyObject *take_events(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    PyObject *text = PyUnicode_FromString(events);
    memset(events, 0, sizeof events);
    return text;
}

static PyObject *wrap_owned(pobj_object *object)
{
    PyObject *wrapper = object ? pobj_wrap(object) : Py_NewRef(Py_None);
    pobj_release(object);
    return wrapper;
}

/* ---- Row ---- */

static void visit_row(pobj_object *self, pobj_visitor visitor, void *arg)
{
    for (size_t i = 0; i < ((Row *)self)->count; i++)
        visitor(&((Row *)self)->cells[i], "cells", (int64_t)i, arg);
}

static PyObject *new_row(PyObject *Py_UNUSED(module), PyObject *count)
{
    size_t size = PyLong_AsSize_t(count);
    Row *row = (Row *)pobj_allocate(row_type, size * sizeof(pobj_field));
    row->count = size;
    pobj_publish(&row->head);
    return wrap_owned(&row->head);
}

static PyObject *row_put(PyObject *self, PyObject *args)
{
    Py_ssize_t index;
    PyObject *value;
    int kind = POBJ_STRONG_EDGE;
    Row *row = (Row *)pobj_borrow_as(self, row_type);
    pobj_object *item =
        row && PyArg_ParseTuple(args, "nO|i", &index, &value, &kind) ? pobj_unwrap(value) : NULL;
    if (!item)
        return NULL;
    pobj_field edge = pobj_edge_new(item, kind);
    CHECK(pobj_edge_target(edge) == item);
    pobj_object_lock(&row->head);
    edge = pobj_edge_swap(&row->cells[index], edge);
    pobj_object_unlock(&row->head);
    pobj_edge_drop(edge);
    pobj_release(item);
    Py_RETURN_NONE;
}

static PyObject *row_get(PyObject *self, PyObject *index)
{
    Row *row = (Row *)pobj_borrow_as(self, row_type);
    size_t at = PyLong_AsSize_t(index);
    if (!row)
        return NULL;
    pobj_object_lock(&row->head);
    pobj_field copy = pobj_edge_copy(row->cells[at]);
    pobj_object_unlock(&row->head);
    return wrap_owned(pobj_edge_open(copy));
}

static PyObject *row_size(PyObject *self, void *Py_UNUSED(closure))
{
    Row *row = (Row *)pobj_borrow_as(self, row_type);
    return row ? PyLong_FromSize_t(row->count) : NULL;
}

/* ---- Body and Ball ---- */

static int init_body(pobj_object *self) { return note('b'), ((Body *)self)->serial = 7, 0; }
static int init_ball(pobj_object *self) { return note('l'), ((Ball *)self)->radius = 1, 0; }
static void destroy_body(pobj_object *self)
{
    note(pobj_edge_target(((Body *)self)->world) ? 'W' : 'B');
}
static void destroy_ball(pobj_object *Py_UNUSED(self)) { note('L'); }
static void dispose_body(pobj_object *self)
{
    note(pobj_edge_target(((Body *)self)->world) ? '?' : '.');
}

static PyObject *body_join(PyObject *self, PyObject *world)
{
    Body *body = (Body *)pobj_borrow_as(self, body_type);
    pobj_object *owner = body ? pobj_unwrap_as(world, body_type) : NULL;
    if (!owner)
        return NULL;
    pobj_field_store(&body->head, &body->world, owner);
    pobj_release(owner);
    Py_RETURN_NONE;
}

static PyObject *body_call(PyObject *self, PyObject *Py_UNUSED(ignored))
{
    Body *body = (Body *)pobj_borrow_as(self, body_type);
    pobj_object *box = body ? pobj_field_load(&body->head, &body->callback) : NULL;
    PyObject *function = body ? pobj_box_get(box) : NULL;
    PyObject *result = function ? PyObject_CallNoArgs(function) : NULL;
    Py_XDECREF(function);
    pobj_release(box);
    return result;
}

/* ---- Destructors and threads ---- */

static void destroy_guarded(pobj_object *Py_UNUSED(self))
{
    note(PyThreadState_GetUnchecked() ? 'A' : 'D');
    pthread_mutex_lock(&library_mutex);
    pthread_mutex_unlock(&library_mutex);
}

static void destroy_hosted(pobj_object *Py_UNUSED(self))
{
    PyErr_SetString(PyExc_OSError, "left by a destructor");
}

static PyObject *under_the_mutex(PyObject *Py_UNUSED(module), PyObject *function)
{
    pthread_mutex_lock(&library_mutex);
    PyObject *result = PyObject_CallNoArgs(function);
    pthread_mutex_unlock(&library_mutex);
    return result;
}

static void *release(void *object) { return pobj_release(object), NULL; }

/* Joins while attached, so with the GIL a release that waited would hang. None: a hosted object. */
static PyObject *release_elsewhere(PyObject *Py_UNUSED(module), PyObject *value)
{
    pthread_t thread;
    pobj_object *object = value == Py_None ? pobj_new(hosted_type) : pobj_box_new(value);
    CHECK(object && !pthread_create(&thread, NULL, release, object) && !pthread_join(thread, NULL));
    Py_RETURN_NONE;
}

/* ---- The rest ---- */

static PyObject *check_sets(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    pobj_object *set = pobj_set_new(), *item = pobj_new_sized(row_type, 64), *list;
    CHECK(!pobj_edge_target(((Row *)item)->cells[7]) && !pobj_new_sized(row_type, SIZE_MAX));
    CHECK(pobj_set_add(set, item) == 1 && pobj_set_add(set, item) == 0);
    CHECK(pobj_set_contains(set, item) == 1 && pobj_set_contains(set, set) == 0);
    CHECK(pobj_set_size(set) == 1 && pobj_list_size(list = pobj_set_items(set)) == 1);
    CHECK((uint32_t)pobj_word(item) == 3);
    CHECK(pobj_set_discard(set, item) == 1 && pobj_set_discard(set, item) == 0);
    CHECK(pobj_set_add(set, item) == 1 && pobj_set_clear(set) == POBJ_OK && !pobj_set_size(set));
    CHECK(pobj_set_add(list, item) == POBJ_ERR_TYPE && pobj_set_add(set, NULL) == POBJ_ERR_TYPE);
    CHECK(pobj_set_size(NULL) == POBJ_ERR_TYPE && !pobj_set_items(list));
    CHECK(pobj_cast(item, row_type) == item && !pobj_cast(item, body_type) &&
          !pobj_cast(NULL, row_type));
    pobj_release(list);
    Body *abandoned = (Body *)pobj_allocate(body_type, 0);
    abandoned->other = pobj_edge_new(item, POBJ_STRONG_EDGE);
    pobj_discard(&abandoned->head);
    CHECK((uint32_t)pobj_word(item) == 1 && pobj_api_version() == POBJ_API_VERSION);
    pobj_release(item);
    return wrap_owned(set);
}

static PyObject *refusals(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    const pobj_slot wrong[][3] = {
        {POBJ_BASE(ball_type), POBJ_SLOTS_END},
        {POBJ_BASE(pobj_type_find("pyobjpreserve.RefList")), POBJ_SLOTS_END},
        {POBJ_EDGE(Body, world, POBJ_WEAK_EDGE | POBJ_OWNER_EDGE), POBJ_SLOTS_END},
        {POBJ_MEMBER(Body, mass, POBJ_COMPLEX64, 0), POBJ_SLOTS_END},
        {POBJ_MEMBER(Body, mass, POBJ_INT64, 0), POBJ_EDGE(Body, mass, 0), POBJ_SLOTS_END},
        {POBJ_INIT(init_body), POBJ_INIT(init_ball), POBJ_SLOTS_END},
        {{.kind = 999}, POBJ_SLOTS_END},
    };
    PyObject *reasons = PyList_New(0);
    for (size_t i = 0; i < sizeof wrong / sizeof *wrong; i++) {
        const char *why;
        CHECK(!pobj_type_define("slots_module.Wrong", sizeof(Body), wrong[i], &why));
        PyObject *reason = PyUnicode_FromString(why);
        PyList_Append(reasons, reason);
        Py_DECREF(reason);
    }
    return reasons;
}

static PyObject *add_one(PyObject *Py_UNUSED(module), PyObject *value)
{
    pobj_tensor_view view;
    pobj_object *tensor = pobj_unwrap(value);
    CHECK(pobj_tensor_read(tensor, &view) == POBJ_OK && view.dtype == POBJ_FLOAT32);
    *(float *)view.data += 1;
    CHECK(pobj_storage_mark_written(view.storage) == POBJ_OK);
    CHECK(pobj_storage_mark_written(tensor) == POBJ_ERR_TYPE);
    pobj_release(view.storage);
    pobj_release(tensor);
    Py_RETURN_NONE;
}

static PyObject *table(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    return PyLong_FromVoidPtr((void *)pobj_get_table());
}

static int exec_module(PyObject *Py_UNUSED(module))
{
    static PyMethodDef row_methods[] = {
        {"put", row_put, METH_VARARGS, NULL}, {"get", row_get, METH_O, NULL}, {0}};
    static PyGetSetDef row_getsets[] = {{"size", row_size, NULL, NULL, NULL}, {0}};
    static PyMethodDef body_methods[] = {
        {"join", body_join, METH_O, NULL}, {"call", body_call, METH_NOARGS, NULL}, {0}};
    if (pobj_import() < 0)
        return -1;
    const pobj_slot row[] = {POBJ_VISIT(visit_row), POBJ_OPTIONS(POBJ_MADE_IN_C),
                             POBJ_METHODS(row_methods), POBJ_GETSETS(row_getsets), POBJ_SLOTS_END};
    const pobj_slot body[] = {
        POBJ_EDGE(Body, world, POBJ_OWNER_EDGE | POBJ_READONLY),
        POBJ_EDGE(Body, other, 0),
        POBJ_EDGE(Body, secret, POBJ_HIDDEN),
        POBJ_EDGE(Body, callback, POBJ_BOXED),
        POBJ_MEMBER(Body, mass, POBJ_FLOAT64, 0),
        POBJ_MEMBER(Body, level, POBJ_INT8, 0),
        POBJ_MEMBER(Body, awake, POBJ_BOOL, 0),
        POBJ_MEMBER(Body, serial, POBJ_UINT32, POBJ_READONLY),
        POBJ_INIT(init_body),
        POBJ_DESTROY(destroy_body),
        POBJ_DISPOSE(dispose_body),
        POBJ_METHODS(body_methods),
        POBJ_SLOTS_END,
    };
    row_type = pobj_type_define("slots_module.Row", sizeof(Row), row, NULL);
    body_type = pobj_type_define("slots_module.Body", sizeof(Body), body, NULL);
    const pobj_slot ball[] = {POBJ_BASE(body_type), POBJ_MEMBER(Ball, radius, POBJ_FLOAT32, 0),
                              POBJ_INIT(init_ball), POBJ_DESTROY(destroy_ball), POBJ_SLOTS_END};
    const pobj_slot guarded[] = {POBJ_DESTROY(destroy_guarded), POBJ_OPTIONS(POBJ_DESTROY_DETACHED),
                                 POBJ_SLOTS_END};
    const pobj_slot hosted[] = {POBJ_DESTROY(destroy_hosted), POBJ_OPTIONS(POBJ_DESTROY_ATTACHED),
                                POBJ_SLOTS_END};
    ball_type = pobj_type_define("slots_module.Ball", sizeof(Ball), ball, NULL);
    guarded_type = pobj_type_define("slots_module.Guarded", sizeof(pobj_object), guarded, NULL);
    hosted_type = pobj_type_define("slots_module.Hosted", sizeof(pobj_object), hosted, NULL);
    return 0;
}

static PyMethodDef functions[] = {
    {"take_events", take_events, METH_NOARGS, NULL},
    {"new_row", new_row, METH_O, NULL},
    {"under_the_mutex", under_the_mutex, METH_O, NULL},
    {"release_elsewhere", release_elsewhere, METH_O, NULL},
    {"check_sets", check_sets, METH_NOARGS, NULL},
    {"refusals", refusals, METH_NOARGS, NULL},
    {"add_one", add_one, METH_O, NULL},
    {"table", table, METH_NOARGS, NULL},
    {0},
};

static PyModuleDef_Slot slots[] = {
    {Py_mod_exec, exec_module}, {Py_mod_gil, Py_MOD_GIL_NOT_USED}, {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "slots_module",
                                 .m_methods = functions, .m_slots = slots};

PyMODINIT_FUNC PyInit_slots_module(void) { return PyModuleDef_Init(&definition); }
