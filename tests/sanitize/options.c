// The sanitizers' settings. They are part of each program, since many tests start theirs in an empty environment.

#define _GNU_SOURCE
#include <pthread.h>

#define COMMON "log_path=" REPORTS "/report:handle_abort=1:"

// The tests' wiretap is preloaded, and so comes before the runtime. GCC 12's guess at the bounds of a loaded library's
// thread-local storage can be wrong, which crashes the search for leaks.
const char* __asan_default_options(void) {
  return COMMON "verify_asan_link_order=0:intercept_tls_get_addr=0:detect_stack_use_after_return=1";
}

// GCC's runtime for it ignores log_path, so it aborts, which ASan reports.
const char* __ubsan_default_options(void) { return COMMON "abort_on_error=1:print_summary=1:report_error_type=1"; }

// A forked child may start a communicator of its own. The libraries' threads outlive main() by design.
const char* __tsan_default_options(void) {
  return COMMON "die_after_fork=0:report_thread_leaks=0:second_deadlock_stack=1:atexit_sleep_ms=0";
}

// The loader's lock, which TSan cannot see, orders a library's constructors before its use by a second thread that
// loads it at the same time.
const char* __tsan_default_suppressions(void) { return "race:_GLOBAL__sub_I_"; }

// A thread of a forked child would get the stack, and so the id, of one of its parent's, at which TSan gives up. None
// of those stacks is large enough after this.
static void askForLargerStacks(void) {
  pthread_attr_t attributes;
  size_t bytes = 0;
  pthread_getattr_default_np(&attributes);
  pthread_attr_getstacksize(&attributes, &bytes);
  pthread_attr_setstacksize(&attributes, bytes + (1 << 20));
  pthread_setattr_default_np(&attributes);
  pthread_attr_destroy(&attributes);
}

__attribute__((constructor)) static void beforeForks(void) { pthread_atfork(NULL, NULL, askForLargerStacks); }
