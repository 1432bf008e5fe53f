/* Every function that Warren calls in Flux, and in the JSON library that Flux
 * has loaded. None is linked: bindgen turns this list into a table, which is
 * filled when a Flux host loads the library.
 *
 * With WARREN_CHECK_AGAINST_FLUX the list becomes plain prototypes beside
 * Flux's own, so that a compiler reports any that differ. */

#ifdef WARREN_CHECK_AGAINST_FLUX
#define FLUX_SHELL_PLUGIN_NAME "warren"
#include <flux/core.h>
#include <flux/jobtap.h>
#include <flux/shell.h>
#include <jansson.h>
#else
typedef __SIZE_TYPE__ size_t;
typedef __UINT32_TYPE__ uint32_t;
typedef __UINT64_TYPE__ flux_jobid_t;
typedef struct flux_t flux_t;
typedef struct flux_future_t flux_future_t;
typedef struct flux_kvs_txn_t flux_kvs_txn_t;
typedef struct flux_msg_handler_t flux_msg_handler_t;
typedef struct flux_msg_t flux_msg_t;
typedef struct flux_plugin_arg_t flux_plugin_arg_t;
typedef struct flux_plugin_t flux_plugin_t;
typedef struct flux_reactor_t flux_reactor_t;
typedef struct flux_shell_t flux_shell_t;
typedef struct flux_watcher_t flux_watcher_t;
typedef struct json_error_t json_error_t;
typedef struct json_t json_t;
typedef void (*flux_continuation_f)(flux_future_t *, void *);
typedef void (*flux_free_f)(void *);
typedef void (*flux_msg_handler_f)(flux_t *, flux_msg_handler_t *, const flux_msg_t *, void *);
typedef int (*flux_plugin_f)(flux_plugin_t *, const char *, flux_plugin_arg_t *, void *);
typedef void (*flux_watcher_f)(flux_reactor_t *, flux_watcher_t *, int, void *);
#endif

#define WARREN_FLUX_FUNCTIONS(F) \
    F(json_t *, json_loads, const char *, size_t, json_error_t *) \
    F(char *, json_dumps, const json_t *, size_t) \
    F(json_t *, json_object_get, const json_t *, const char *) \
    F(int, json_object_set_new, json_t *, const char *, json_t *) \
    F(json_t *, json_array_get, const json_t *, size_t) \
    F(const char *, json_string_value, const json_t *) \
    F(int, flux_plugin_add_handler, flux_plugin_t *, const char *, flux_plugin_f, void *) \
    F(int, flux_plugin_set_name, flux_plugin_t *, const char *) \
    F(const char *, flux_plugin_get_conf, flux_plugin_t *) \
    F(int, flux_plugin_aux_set, flux_plugin_t *, const char *, void *, flux_free_f) \
    F(int, flux_plugin_arg_unpack, flux_plugin_arg_t *, int, const char *, ...) \
    F(int, flux_plugin_arg_set, flux_plugin_arg_t *, int, const char *) \
    F(void, flux_plugin_arg_destroy, flux_plugin_arg_t *) \
    F(int, flux_core_version, int *, int *, int *) \
    F(flux_t *, flux_open, const char *, int) \
    F(void, flux_close, flux_t *) \
    F(const char *, flux_attr_get, flux_t *, const char *) \
    F(int, flux_log, flux_t *, int, const char *, ...) \
    F(flux_reactor_t *, flux_get_reactor, flux_t *) \
    F(flux_watcher_t *, flux_fd_watcher_create, flux_reactor_t *, int, int, flux_watcher_f, void *) \
    F(flux_watcher_t *, flux_timer_watcher_create, flux_reactor_t *, double, double, flux_watcher_f, void *) \
    F(void, flux_watcher_start, flux_watcher_t *) \
    F(void, flux_watcher_destroy, flux_watcher_t *) \
    F(flux_future_t *, flux_rpc, flux_t *, const char *, const char *, uint32_t, int) \
    F(int, flux_rpc_get, flux_future_t *, const char **) \
    F(int, flux_rpc_get_unpack, flux_future_t *, const char *, ...) \
    F(uint32_t, flux_rpc_get_matchtag, flux_future_t *) \
    F(int, flux_future_then, flux_future_t *, double, flux_continuation_f, void *) \
    F(int, flux_future_get, flux_future_t *, const void **) \
    F(void, flux_future_reset, flux_future_t *) \
    F(void, flux_future_destroy, flux_future_t *) \
    F(int, flux_request_decode, const flux_msg_t *, const char **, const char **) \
    F(int, flux_respond, flux_t *, const flux_msg_t *, const char *) \
    F(int, flux_msg_get_userid, const flux_msg_t *, uint32_t *) \
    F(const flux_msg_t *, flux_msg_incref, const flux_msg_t *) \
    F(void, flux_msg_decref, const flux_msg_t *) \
    F(flux_kvs_txn_t *, flux_kvs_txn_create, void) \
    F(int, flux_kvs_txn_put, flux_kvs_txn_t *, int, const char *, const char *) \
    F(void, flux_kvs_txn_destroy, flux_kvs_txn_t *) \
    F(flux_future_t *, flux_kvs_commit, flux_t *, const char *, int, flux_kvs_txn_t *) \
    F(int, flux_job_kvs_key, char *, int, flux_jobid_t, const char *) \
    F(int, flux_job_id_parse, const char *, flux_jobid_t *) \
    F(int, flux_job_id_encode, flux_jobid_t, const char *, char *, size_t) \
    F(flux_t *, flux_jobtap_get_flux, flux_plugin_t *) \
    F(int, flux_jobtap_service_register_ex, flux_plugin_t *, const char *, uint32_t, flux_msg_handler_f, void *) \
    F(int, flux_jobtap_job_subscribe, flux_plugin_t *, flux_jobid_t) \
    F(flux_plugin_arg_t *, flux_jobtap_job_lookup, flux_plugin_t *, flux_jobid_t) \
    F(int, flux_jobtap_dependency_add, flux_plugin_t *, flux_jobid_t, const char *) \
    F(int, flux_jobtap_dependency_remove, flux_plugin_t *, flux_jobid_t, const char *) \
    F(int, flux_jobtap_prolog_start, flux_plugin_t *, const char *) \
    F(int, flux_jobtap_prolog_finish, flux_plugin_t *, flux_jobid_t, const char *, int) \
    F(int, flux_jobtap_epilog_start, flux_plugin_t *, const char *) \
    F(int, flux_jobtap_epilog_finish, flux_plugin_t *, flux_jobid_t, const char *, int) \
    F(int, flux_jobtap_raise_exception, flux_plugin_t *, flux_jobid_t, const char *, int, const char *, ...) \
    F(int, flux_jobtap_event_post_pack, flux_plugin_t *, flux_jobid_t, const char *, const char *, ...) \
    F(int, flux_jobtap_jobspec_update_id_pack, flux_plugin_t *, flux_jobid_t, const char *, ...) \
    F(int, flux_jobtap_reprioritize_job, flux_plugin_t *, flux_jobid_t, unsigned int) \
    F(int, flux_jobtap_reprioritize_all, flux_plugin_t *) \
    F(flux_shell_t *, flux_plugin_get_shell, flux_plugin_t *) \
    F(flux_t *, flux_shell_get_flux, flux_shell_t *) \
    F(int, flux_shell_info_unpack, flux_shell_t *, const char *, ...) \
    F(const char *, flux_shell_getenv, flux_shell_t *, const char *) \
    F(int, flux_shell_setenvf, flux_shell_t *, int, const char *, const char *, ...) \
    F(int, flux_shell_unsetenv, flux_shell_t *, const char *) \
    F(void, flux_shell_log, const char *, int, const char *, int, const char *, ...) \
    F(void, flux_shell_raise, const char *, int, const char *, ...)

#ifdef WARREN_CHECK_AGAINST_FLUX
#define PROTOTYPE(result, name, ...) result name(__VA_ARGS__);
WARREN_FLUX_FUNCTIONS(PROTOTYPE)
#else
#define SLOT(result, name, ...) result (*name)(__VA_ARGS__);
#define NAME(result, name, ...) #name " "
struct warren_flux_table {
    WARREN_FLUX_FUNCTIONS(SLOT)
};
static const char *const WARREN_FLUX_NAMES = WARREN_FLUX_FUNCTIONS(NAME);
#endif
