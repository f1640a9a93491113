// Stands in for NCCL's logger, which is variadic and so cannot be written with ctypes.
#include <stdarg.h>
#include <stdio.h>

enum { kWarn = 2, kInfo = 3 };
enum { kShownByDefault = 0x1 | 0x80 | 0x1000 };  // the subsystems that NCCL_DEBUG=INFO prints

__attribute__((format(printf, 5, 6))) void logLikeNccl(int level, unsigned long subsystems, const char* file, int line,
                                                       const char* format, ...) {
  char text[1024];  // NCCL cuts its lines there too
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  const char* label = level == kWarn ? "WARN" : level == kInfo && (subsystems & kShownByDefault) ? "INFO" : "HIDDEN";
  fprintf(stderr, "NCCL %s %s [%s:%d]\n", label, text, file, line);
}
