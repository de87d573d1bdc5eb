/* Threads that gather shuffled rows into batches, a few ahead of the training loop.
 *
 * The workers read the data through views and make tensors over buffers of their own, all without
 * the interpreter. They own no reference to the loader, so dropping it stops them. The destructor
 * runs detached, so that Python carries on while it joins them. */
#include <Python.h>
#include <pthread.h>
#include <pyobjpreserve.h>
#include <stdbool.h>

enum { MAX_THREADS = 16, AHEAD = 2 * MAX_THREADS };

typedef struct {
    bool ready;
    pobj_object *features, *labels; /* owned; NULL if memory ran out */
} batch;

typedef struct {
    pobj_object head;
    pthread_mutex_t mutex;
    pthread_cond_t changed;
    /* Set once, under the mutex. */
    pobj_tensor_view features, labels;
    int64_t *order, batch_size, batch_count, ahead;
    pthread_t threads[MAX_THREADS];
    int thread_count;
    /* Under the mutex. Batch n waits in slot n % ahead. */
    batch slots[AHEAD];
    int64_t claimed, taken;
    bool stopping;
} loader;

static const pobj_type *loader_type;

/* ---- The workers ---- */

static void free_buffer(void *data, void *Py_UNUSED(context)) { free(data); }

/* Owned: a new tensor of some rows of a vector or matrix. */
static pobj_object *gather(const pobj_tensor_view *from, size_t itemsize, const int64_t *rows,
                           int64_t count)
{
    int64_t shape[] = {count, from->ndim == 2 ? from->shape[1] : 1};
    int64_t step = from->ndim == 2 ? from->strides[1] : 0;
    size_t nbytes = (size_t)(shape[0] * shape[1]) * itemsize;
    char *data = malloc(nbytes + 1), *next = data;
    pobj_object *storage = data ? pobj_storage_new(data, nbytes, free_buffer, NULL) : NULL;
    if (!storage) {
        free(data);
        return NULL;
    }
    for (int64_t i = 0; i < shape[0]; i++)
        for (int64_t j = 0; j < shape[1]; j++, next += itemsize)
            memcpy(next, (char *)from->data + rows[i] * from->strides[0] + j * step, itemsize);
    pobj_object *tensor = pobj_tensor_new(storage, from->dtype, from->ndim, shape, NULL, 0);
    pobj_release(storage);
    return tensor;
}

static void *work(void *argument)
{
    loader *self = argument;
    pthread_mutex_lock(&self->mutex);
    while (!self->stopping && self->claimed < self->batch_count) {
        if (self->claimed == self->taken + self->ahead) {
            pthread_cond_wait(&self->changed, &self->mutex);
            continue;
        }
        int64_t number = self->claimed++, first = number * self->batch_size;
        int64_t count = Py_MIN(self->batch_size, self->labels.shape[0] - first);
        pthread_mutex_unlock(&self->mutex);
        batch made = {true, gather(&self->features, sizeof(float), self->order + first, count),
                      gather(&self->labels, sizeof(int64_t), self->order + first, count)};
        pthread_mutex_lock(&self->mutex);
        self->slots[number % self->ahead] = made;
        pthread_cond_broadcast(&self->changed);
    }
    pthread_mutex_unlock(&self->mutex);
    return NULL;
}

/* The next batch, or one that is not ready if there are no more. */
static batch take(loader *self)
{
    batch next = {0};
    pthread_mutex_lock(&self->mutex);
    while (self->taken < self->batch_count && !self->slots[self->taken % self->ahead].ready)
        pthread_cond_wait(&self->changed, &self->mutex);
    if (self->taken < self->batch_count) {
        batch *slot = &self->slots[self->taken++ % self->ahead];
        next = *slot;
        *slot = (batch){0};
        pthread_cond_broadcast(&self->changed);
    }
    pthread_mutex_unlock(&self->mutex);
    return next;
}

/* The numbers below count, shuffled with SplitMix64. NULL if memory ran out. */
static int64_t *shuffled(int64_t count, uint64_t seed)
{
    int64_t *order = calloc((size_t)count + 1, sizeof *order);
    for (int64_t i = 0; order && i < count; i++) {
        uint64_t bits = seed += 0x9e3779b97f4a7c15u;
        bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9u;
        bits = (bits ^ bits >> 27) * 0x94d049bb133111ebu;
        uint64_t j = (bits ^ bits >> 31) % (uint64_t)(i + 1);
        order[i] = order[j];
        order[j] = i;
    }
    return order;
}

/* ---- The native type ---- */

static int loader_init(pobj_object *object)
{
    loader *self = (loader *)object;
    if (pthread_mutex_init(&self->mutex, NULL) != 0)
        return -1;
    if (pthread_cond_init(&self->changed, NULL) == 0)
        return 0;
    pthread_mutex_destroy(&self->mutex);
    return -1;
}

static void loader_destroy(pobj_object *object)
{
    loader *self = (loader *)object;
    pthread_mutex_lock(&self->mutex);
    self->stopping = true;
    pthread_cond_broadcast(&self->changed);
    pthread_mutex_unlock(&self->mutex);
    for (int i = 0; i < self->thread_count; i++)
        pthread_join(self->threads[i], NULL);
    for (int i = 0; i < AHEAD; i++) {
        pobj_release(self->slots[i].features);
        pobj_release(self->slots[i].labels);
    }
    pobj_release(self->features.storage);
    pobj_release(self->labels.storage);
    free(self->order);
    pthread_cond_destroy(&self->changed);
    pthread_mutex_destroy(&self->mutex);
}

/* ---- Python ---- */

/* False with an exception. Either way, release view->storage. */
static bool read_view(PyObject *wrapper, pobj_tensor_view *view, int dtype, int ndim,
                      const char *expected)
{
    pobj_object *tensor = pobj_unwrap(wrapper);
    if (!tensor)
        return false;
    int status = pobj_tensor_read(tensor, view);
    pobj_release(tensor);
    if (status == POBJ_OK && view->dtype == dtype && view->ndim == ndim)
        return true;
    if (status == POBJ_ERR_RELEASED)
        PyErr_SetString(PyExc_RuntimeError, "the tensor's data has been released");
    else
        PyErr_SetString(PyExc_TypeError, expected);
    return false;
}

/* Takes over the views and the order, unless it returns why not. */
static const char *begin(loader *self, const pobj_tensor_view views[2], int64_t *order,
                         int64_t batch_size, int threads)
{
    const char *problem = "this Loader has already been started";
    pthread_mutex_lock(&self->mutex);
    if (!self->order) {
        while (self->thread_count < threads &&
               pthread_create(&self->threads[self->thread_count], NULL, work, self) == 0)
            self->thread_count++;
        problem = self->thread_count ? NULL : "could not start a thread";
    }
    if (!problem) {
        int64_t rows = views[1].shape[0];
        self->features = views[0];
        self->labels = views[1];
        self->order = order;
        self->batch_size = batch_size;
        self->batch_count = rows / batch_size + (rows % batch_size != 0);
        self->ahead = 2 * self->thread_count;
    }
    pthread_mutex_unlock(&self->mutex);
    return problem;
}

static PyObject *start(PyObject *wrapper, PyObject *args)
{
    PyObject *features, *labels;
    long long batch_size;
    unsigned long long seed;
    int threads;
    if (!PyArg_ParseTuple(args, "OOLKi", &features, &labels, &batch_size, &seed, &threads))
        return NULL;
    if (batch_size < 1 || threads < 1 || threads > MAX_THREADS)
        return PyErr_Format(PyExc_ValueError, "a Loader needs batch_size >= 1 and 1 to %d threads",
                            MAX_THREADS);
    pobj_tensor_view views[2] = {0};
    int64_t *order = NULL;
    const char *problem;
    loader *self = (loader *)pobj_borrow_as(wrapper, loader_type);
    if (self &&
        read_view(features, &views[0], POBJ_FLOAT32, 2, "features must be a float32 matrix") &&
        read_view(labels, &views[1], POBJ_INT64, 1, "labels must be an int64 vector")) {
        if (views[0].shape[0] != views[1].shape[0])
            PyErr_SetString(PyExc_ValueError, "there must be one label for each row of features");
        else if (!(order = shuffled(views[1].shape[0], seed)))
            PyErr_NoMemory();
        else if ((problem = begin(self, views, order, batch_size, threads)))
            PyErr_SetString(PyExc_RuntimeError, problem);
    }
    if (!PyErr_Occurred())
        Py_RETURN_NONE;
    pobj_release(views[0].storage);
    pobj_release(views[1].storage);
    free(order);
    return NULL;
}

static PyObject *next_batch(PyObject *wrapper, PyObject *Py_UNUSED(ignored))
{
    loader *self = (loader *)pobj_borrow_as(wrapper, loader_type);
    if (!self)
        return NULL;
    batch next;
    Py_BEGIN_ALLOW_THREADS
    next = take(self);
    Py_END_ALLOW_THREADS
    PyObject *features = NULL, *labels = NULL, *pair = NULL;
    if (!next.ready)
        PyErr_SetNone(PyExc_StopIteration);
    else if (!next.features || !next.labels)
        PyErr_NoMemory();
    else if ((features = pobj_wrap(next.features)) && (labels = pobj_wrap(next.labels)))
        pair = PyTuple_Pack(2, features, labels);
    Py_XDECREF(features);
    Py_XDECREF(labels);
    pobj_release(next.features);
    pobj_release(next.labels);
    return pair;
}

static PyMethodDef methods[] = {
    {"_start", start, METH_VARARGS, NULL},
    {"__next__", next_batch, METH_NOARGS, NULL},
    {0},
};

static int exec_module(PyObject *Py_UNUSED(module))
{
    if (pobj_import() < 0)
        return -1;
    const pobj_slot loader_slots[] = {
        POBJ_INIT(loader_init),
        POBJ_DESTROY(loader_destroy),
        POBJ_OPTIONS(POBJ_DESTROY_DETACHED),
        POBJ_METHODS(methods),
        POBJ_SLOTS_END,
    };
    const char *why;
    loader_type = pobj_type_define("loader.Loader", sizeof(loader), loader_slots, &why);
    if (!loader_type)
        PyErr_SetString(PyExc_ImportError, why);
    return loader_type ? 0 : -1;
}

static PyModuleDef_Slot slots[] = {
    {Py_mod_exec, exec_module},
    {Py_mod_gil, Py_MOD_GIL_NOT_USED},
    {0},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "loader._loader",
    .m_slots = slots,
};

PyMODINIT_FUNC PyInit__loader(void) { return PyModuleDef_Init(&definition); }
