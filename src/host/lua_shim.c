/* warren_call for Lua 5.1 to 5.4. It is C so that a Lua error, which is a
 * longjmp, never passes over a Rust destructor.
 *
 * Only calls that are alike in all those versions are used, and they are weak
 * so that the library also loads where there is no Lua. */

#include <string.h>

#include "warren.h"

typedef struct lua_State lua_State;
typedef int (*lua_CFunction)(lua_State *);

#define WEAK __attribute__((weak))
WEAK int lua_gettop(lua_State *);
WEAK const char *lua_tolstring(lua_State *, int, size_t *);
WEAK void lua_pushlstring(lua_State *, const char *, size_t);
WEAK void lua_pushboolean(lua_State *, int);
WEAK void lua_pushcclosure(lua_State *, lua_CFunction, int);
WEAK void lua_createtable(lua_State *, int, int);
WEAK void lua_setfield(lua_State *, int, const char *);

enum { MOST_ARGUMENTS = 32 };

/* ok, reply = warren.call(operation, ...) */
static int call(lua_State *lua) {
    const char *arguments[MOST_ARGUMENTS];
    size_t count = 0;
    int top = lua_gettop(lua);
    for (int index = 2; index <= top && count < MOST_ARGUMENTS; index++)
        arguments[count++] = lua_tolstring(lua, index, NULL);

    char *reply;
    const char *operation = top > 0 ? lua_tolstring(lua, 1, NULL) : NULL;
    lua_pushboolean(lua, warren_call(operation, count, arguments, &reply) == WARREN_OK);
    lua_pushlstring(lua, reply, strlen(reply));
    warren_free(reply);
    return 2;
}

int warren_open_lua_module(lua_State *lua) {
    lua_createtable(lua, 0, 2);
    lua_pushcclosure(lua, call, 0);
    lua_setfield(lua, -2, "call");
    lua_pushlstring(lua, warren_version(), strlen(warren_version()));
    lua_setfield(lua, -2, "version");
    return 1;
}
