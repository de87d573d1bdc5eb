/* Jobs that count primes, and a queue whose threads run them. Include pyobjpreserve.h first.
 * Any thread may call any function. Arguments are borrowed. A status is one of pyobjpreserve's. */

/* Declares the two types. Call it once, before the rest. A status. */
int jobqueue_setup(void);

/* A status. */
int job_set_limit(pobj_object *job, uint32_t limit);
/* How many primes lie below the limit; negative until the job has run. */
int64_t job_primes(pobj_object *job);

/* A status. */
int queue_set_workers(pobj_object *queue, int workers);
/* A status; POBJ_ERR_MEMORY also if no thread could be started. */
int queue_submit(pobj_object *queue, pobj_object *job);
/* Owned: the job that finished first. NULL if none finishes in time. */
pobj_object *queue_take(pobj_object *queue, double seconds);
