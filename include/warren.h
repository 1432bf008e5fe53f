/* Warren's C ABI. docs/c-abi.md describes each operation.
 *
 * Every function may be called from any thread. None unwinds, exits or installs
 * a signal handler. Later releases add operations and keep these as they are.
 */
#ifndef WARREN_H
#define WARREN_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

/* What warren_call returns. A number is never reused. */
#define WARREN_OK 0       /* Yes. The reply is the result. */
#define WARREN_NO 1       /* No, or it failed. The reply says why. */
#define WARREN_USAGE 2    /* An unknown operation, or wrong arguments. */
#define WARREN_INTERNAL 3 /* A bug in Warren, which was contained. */

/* The library's version, such as "0.1.0". The caller does not free it. */
const char *warren_version(void);

/* Performs `operation` on `count` NUL-terminated `arguments`.
 *
 * A NULL argument is the empty string, and bytes that are not UTF-8 are
 * replaced. `arguments` may be NULL if `count` is 0. Unless `reply` is NULL,
 * *reply is always set to UTF-8 text, which the caller passes to warren_free.
 */
int warren_call(const char *operation, size_t count,
                const char *const *arguments, char **reply);

/* Frees a reply. NULL is ignored. */
void warren_free(char *reply);

#ifdef __cplusplus
}
#endif

#endif
