/* The queue keeps its jobs in lists that it holds by fields, so the collector sees them.
 *
 * A worker owns a reference to the queue and ends when no job is waiting. So a busy queue stays
 * alive, an idle one is freed like any object, and there is nothing to close.
 *
 * Every reference used under the mutex is an owned one, so nothing there waits for the
 * interpreter. */
#include <pthread.h>
#include <pyobjpreserve.h>
#include <stdbool.h>
#include <time.h>

#include "jobqueue.h"

typedef struct {
    pobj_object head;
    pobj_field then; /* a job to run after this one */
    /* Under the object's lock, which Python takes to read or write them. */
    uint32_t _limit;
    int64_t _primes; /* negative until the job has run */
} job;

typedef struct {
    pobj_object head;
    pobj_field waiting, finished; /* lists */
    pthread_mutex_t mutex;
    pthread_cond_t job_finished;
    int workers, max_workers;
} queue;

static const pobj_type *job_type, *queue_type;

static job *as_job(pobj_object *object) { return (job *)pobj_cast(object, job_type); }

static queue *as_queue(pobj_object *object) { return (queue *)pobj_cast(object, queue_type); }

/* ---- Jobs ---- */

static int job_init(pobj_object *self)
{
    ((job *)self)->_primes = -1;
    return 0;
}

static void run(job *self)
{
    pobj_object_lock(&self->head);
    uint64_t limit = self->_limit;
    pobj_object_unlock(&self->head);
    int64_t primes = 0;
    for (uint64_t number = 2; number < limit; number++) {
        uint64_t divisor = 2;
        while (divisor * divisor <= number && number % divisor)
            divisor++;
        primes += divisor * divisor > number;
    }
    pobj_object_lock(&self->head);
    self->_primes = primes;
    pobj_object_unlock(&self->head);
}

/* ---- Queues ---- */

static bool store_new_list(pobj_object *owner, pobj_field *field)
{
    pobj_object *list = pobj_list_new();
    pobj_field_store(owner, field, list);
    pobj_release(list);
    return list != NULL;
}

static int queue_init(pobj_object *object)
{
    queue *self = (queue *)object;
    self->max_workers = 1;
    if (!store_new_list(object, &self->waiting) || !store_new_list(object, &self->finished) ||
        pthread_mutex_init(&self->mutex, NULL) != 0)
        return -1;
    if (pthread_cond_init(&self->job_finished, NULL) == 0)
        return 0;
    pthread_mutex_destroy(&self->mutex);
    return -1;
}

static void queue_destroy(pobj_object *object)
{
    pthread_cond_destroy(&((queue *)object)->job_finished);
    pthread_mutex_destroy(&((queue *)object)->mutex);
}

static int push(queue *self, pobj_field *field, pobj_object *item)
{
    pobj_object *list = pobj_field_load(&self->head, field);
    int status = pobj_list_append(list, item);
    pobj_release(list);
    return status;
}

static pobj_object *pop(queue *self, pobj_field *field)
{
    pobj_object *list = pobj_field_load(&self->head, field), *item = pobj_list_pop(list, 0);
    pobj_release(list);
    return item;
}

/* Owned. NULL means that this worker has resigned. */
static pobj_object *next_job(queue *self)
{
    pthread_mutex_lock(&self->mutex);
    pobj_object *next = pop(self, &self->waiting);
    self->workers -= !next;
    pthread_mutex_unlock(&self->mutex);
    return next;
}

static void *work(void *argument)
{
    queue *self = argument;
    for (pobj_object *current; (current = next_job(self));) {
        while (as_job(current)) { /* Python can put any Object in a field, so check */
            run(as_job(current));
            pobj_object *then = pobj_field_exchange(current, &as_job(current)->then, NULL);
            pthread_mutex_lock(&self->mutex);
            push(self, &self->finished, current); /* without the memory for it, the job is lost */
            pthread_cond_signal(&self->job_finished);
            pthread_mutex_unlock(&self->mutex);
            pobj_release(current);
            current = then;
        }
        pobj_release(current);
    }
    pobj_release(&self->head);
    return NULL;
}

/* Under the mutex. */
static void add_worker(queue *self)
{
    pthread_t thread;
    pobj_retain(&self->head);
    if (pthread_create(&thread, NULL, work, self) == 0) {
        pthread_detach(thread);
        self->workers++;
    } else {
        pobj_release(&self->head);
    }
}

int queue_set_workers(pobj_object *object, int workers)
{
    queue *self = as_queue(object);
    if (!self)
        return POBJ_ERR_TYPE;
    pthread_mutex_lock(&self->mutex);
    self->max_workers = workers;
    pthread_mutex_unlock(&self->mutex);
    return POBJ_OK;
}

int queue_submit(pobj_object *object, pobj_object *item)
{
    queue *self = as_queue(object);
    if (!self || !as_job(item))
        return POBJ_ERR_TYPE;
    pthread_mutex_lock(&self->mutex);
    if (self->workers < self->max_workers)
        add_worker(self);
    int status = self->workers ? push(self, &self->waiting, item) : POBJ_ERR_MEMORY;
    pthread_mutex_unlock(&self->mutex);
    return status;
}

pobj_object *queue_take(pobj_object *object, double seconds)
{
    queue *self = as_queue(object);
    if (!self)
        return NULL;
    struct timespec end;
    clock_gettime(CLOCK_REALTIME, &end);
    int64_t nanoseconds = end.tv_nsec + (int64_t)(seconds * 1e9);
    end.tv_sec += nanoseconds / 1000000000;
    end.tv_nsec = nanoseconds % 1000000000;

    pobj_object *finished;
    pthread_mutex_lock(&self->mutex);
    for (bool late = false; !(finished = pop(self, &self->finished)) && !late;)
        late = pthread_cond_timedwait(&self->job_finished, &self->mutex, &end) != 0;
    pthread_mutex_unlock(&self->mutex);
    return finished;
}

const char *jobqueue_setup(void)
{
    const pobj_slot job_slots[] = {
        POBJ_EDGE(job, then, POBJ_STRONG_EDGE),
        POBJ_MEMBER(job, _limit, POBJ_UINT32, 0),
        POBJ_MEMBER(job, _primes, POBJ_INT64, POBJ_READONLY),
        POBJ_INIT(job_init),
        POBJ_SLOTS_END,
    };
    const pobj_slot queue_slots[] = {
        POBJ_EDGE(queue, waiting, POBJ_HIDDEN),
        POBJ_EDGE(queue, finished, POBJ_HIDDEN),
        POBJ_INIT(queue_init),
        POBJ_DESTROY(queue_destroy),
        POBJ_SLOTS_END,
    };
    const char *why;
    if (!(job_type = pobj_type_define("jobqueue.Job", sizeof(job), job_slots, &why)) ||
        !(queue_type = pobj_type_define("jobqueue.Queue", sizeof(queue), queue_slots, &why)))
        return why;
    return NULL;
}
