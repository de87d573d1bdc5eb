/* A library whose rules are easy to break. planted.py binds it, with a fault wherever asked. */
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct {
    char text[64];
    int *cell; /* not first, where free() writes valid pointers of its own */
    pthread_t creator;
    pid_t process;
} thing;

thing *thing_new(void)
{
    thing *self = calloc(1, sizeof *self);
    self->cell = calloc(1, sizeof(int));
    self->creator = pthread_self();
    self->process = getpid();
    strcpy(self->text, "some text of the thing's own");
    return self;
}

void thing_free(thing *self)
{
    free(self->cell);
    free(self);
}

int thing_read(thing *self) { return *self->cell; }

/* With freed memory this is wrong, but does not crash. */
int thing_peek(thing *self) { return *(int *)&self->text[32]; }

char *thing_text(thing *self) { return self->text; }

int thing_read_slowly(thing *self)
{
    usleep(300);
    return *self->cell;
}

/* No other call may use the thing meanwhile. */
void thing_rebuild(thing *self)
{
    int *volatile *place = &self->cell;
    int *cell = *place;
    *cell += 1;
    *place = NULL;
    usleep(300);
    *place = cell;
}

/* No other call of this may run meanwhile, on any thing. */
void library_rebuild(void)
{
    static int cell;
    static thing shared = {.cell = &cell};
    thing_rebuild(&shared);
}

void thing_check_thread(thing *self)
{
    if (!pthread_equal(self->creator, pthread_self()))
        abort();
}

void thing_check_process(thing *self)
{
    if (self->process != getpid())
        abort();
}

void *leak_memory(int size) { return malloc(size); }

int leak_descriptor(void) { return open("/dev/null", O_RDONLY); }
