/* What bridge.cpp and the C code under it give each other. */
#ifdef __cplusplus
extern "C" {
#endif

enum { FIBERS = 3 };

typedef struct {
    const char *name;
    void (*before)(void), (*thread)(unsigned index), (*after)(void);
} scenario;

extern const scenario scenarios[];

void bridge_yield(void);
unsigned bridge_fiber(void);
unsigned bridge_random(unsigned limit);
void bridge_fail(void);

#ifdef __cplusplus
}
#endif
