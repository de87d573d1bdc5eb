/* Jobs that count primes, and a queue whose threads run them. Include pyobjpreserve.h first.
 * Any thread may call any function. Arguments are borrowed. A status is one of pyobjpreserve's. */

/* Defines the two types. Call it once, before the rest. NULL, or the cause of a failure. */
const char *jobqueue_setup(void);

/* A status. */
int queue_set_workers(pobj_object *queue, int workers);
/* A status; POBJ_ERR_MEMORY also if no thread could be started. */
int queue_submit(pobj_object *queue, pobj_object *job);
/* Owned: the job that finished first. NULL if none finishes in time. */
pobj_object *queue_take(pobj_object *queue, double seconds);
