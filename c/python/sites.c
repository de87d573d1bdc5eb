/* Where and when each object was made, for pyobjpreserve.debug.
 *
 * A site is an index into `places`, and 0 while tracking is off. Each call of track() begins an era
 * whose sites are all higher than those before it, so a site tells both where and when an object
 * was made. An era's first site has no place: it is for threads that run no Python code.
 *
 * No Python code runs here. It could start a collection or a signal handler in the middle of
 * whatever is creating the object. Any threads add sites at once, under one mutex. */
#include "wrappers.h"

static PyMutex sites_mutex;  /* for changes to the three containers */
static PyObject *places;     /* list: site -> (file, line) or None */
static PyObject *era_sites;  /* dict: place -> its site in this era */
static PyObject *one_copy;   /* dict: place -> itself, so that an era costs a pointer for each */
static PyObject *own_folder; /* frames of files in it are passed over */
static _Atomic uint32_t era;

/* The innermost line outside the package. NULL if there is none, or with an exception. */
static PyObject *current_place(void)
{
    PyObject *place = NULL;
    PyFrameObject *frame = PyThreadState_GetFrame(PyThreadState_Get());
    while (frame) {
        PyCodeObject *code = PyFrame_GetCode(frame);
        bool own = PyUnicode_Tailmatch(code->co_filename, own_folder, 0, PY_SSIZE_T_MAX, -1) > 0;
        if (!own)
            place = Py_BuildValue("Ni", PyUnicode_FromObject(code->co_filename),
                                  PyFrame_GetLineNumber(frame));
        Py_DECREF(code);
        Py_SETREF(frame, own ? PyFrame_GetBack(frame) : NULL);
    }
    return place;
}

/* Under sites_mutex. The new site, or NULL with an exception. */
static PyObject *add_site(PyObject *place)
{
    Py_ssize_t site = PyList_GET_SIZE(places);
    if (site >= (Py_ssize_t)INT32_MAX)
        return PyErr_Format(PyExc_OverflowError, "too many creation sites have been tracked");
    return PyList_Append(places, place) < 0 ? NULL : PyLong_FromSsize_t(site);
}

static PyObject *site_of(PyObject *place)
{
    PyObject *site, *copy;
    if (PyDict_GetItemRef(era_sites, place, &site) != 0)
        return site;
    if (PyDict_SetDefaultRef(one_copy, place, place, &copy) < 0)
        return NULL;
    PyMutex_Lock(&sites_mutex);
    site = add_site(copy);
    if (site && PyDict_SetItem(era_sites, copy, site) < 0)
        Py_CLEAR(site);
    PyMutex_Unlock(&sites_mutex);
    Py_DECREF(copy);
    return site;
}

static uint32_t locate(void)
{
    uint32_t found = atomic_load(&era);
    if (!is_attached())
        return found;
    PyObject *pending = PyErr_GetRaisedException(), *place = current_place();
    PyObject *site = place ? site_of(place) : NULL;
    if (site)
        found = (uint32_t)PyLong_AsSize_t(site);
    Py_XDECREF(site);
    Py_XDECREF(place);
    PyErr_SetRaisedException(pending); /* out of memory here only loses the place */
    return found;
}

void site_note_wrapped(pobj_object *object)
{
    uint32_t placeless = atomic_load(&era);
    if (!atomic_load(&pobj_tracker) || atomic_load(&object->site) != placeless)
        return;
    uint32_t site = locate();
    if (atomic_load(&era) == placeless)    /* else the site would also change when it was made */
        atomic_store(&object->site, site); /* a census takes either value */
}

static PyObject *begin_era(PyObject *folder)
{
    if (!own_folder) {
        Py_XSETREF(places, Py_BuildValue("[O]", Py_None));
        Py_XSETREF(era_sites, PyDict_New());
        Py_XSETREF(one_copy, PyDict_New());
        if (!places || !era_sites || !one_copy)
            return NULL;
        own_folder = Py_NewRef(folder);
    }
    PyObject *site = add_site(Py_None);
    if (site) {
        PyDict_Clear(era_sites);
        atomic_store(&era, (uint32_t)PyLong_AsSize_t(site));
        atomic_store(&pobj_tracker, locate);
    }
    return site;
}

static PyObject *track(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *folder;
    if (!PyArg_ParseTuple(args, "U", &folder))
        return NULL;
    PyMutex_Lock(&sites_mutex);
    PyObject *site = begin_era(folder);
    PyMutex_Unlock(&sites_mutex);
    return site;
}

static PyObject *untrack(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    atomic_store(&pobj_tracker, NULL);
    Py_RETURN_NONE;
}

static PyObject *place_of(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_ssize_t site;
    if (!PyArg_ParseTuple(args, "n", &site))
        return NULL;
    return site && atomic_load(&era) ? PyList_GetItemRef(places, site) : Py_NewRef(Py_None);
}

PyMethodDef site_functions[] = {
    {"track", track, METH_VARARGS, NULL},
    {"untrack", untrack, METH_NOARGS, NULL},
    {"place_of", place_of, METH_VARARGS, NULL},
    {0},
};
