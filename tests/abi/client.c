/* A plain C program that uses the library through warren.h. It prints "ok" if all is as documented. */

#undef NDEBUG
#include <assert.h>
#include <stdio.h>
#include <string.h>

#include "warren.h"

static void expect(int status, const char *words, const char *operation,
                   size_t count, const char *const *arguments) {
    char *reply = NULL;
    int returned = warren_call(operation, count, arguments, &reply);
    if (returned != status || !strstr(reply, words))
        fprintf(stderr, "%s gave %d: %s\n", operation, returned, reply);
    assert(returned == status && strstr(reply, words));
    warren_free(reply);
}

int main(int argc, char **argv) {
    assert(argc == 2 && strcmp(warren_version(), argv[1]) == 0);

    const char *good[] = {"#!/bin/sh\n#DW  persistentdw\tname=mesh\n", NULL, NULL};
    expect(WARREN_OK, "#DW persistentdw name=mesh\n", "check", 3, good);

    const char *misspelt[] = {NULL, "#DW jobdw type=xfs capacity=1GiB nmae=work", ""};
    expect(WARREN_NO, "`nmae`", "check", 3, misspelt);

    const char *not_utf8[] = {"#DW persistentdw name=\xff\xfe\n", NULL, NULL};
    expect(WARREN_NO, "name", "check", 3, not_utf8);

    const char *no_config[] = {NULL, NULL, "/no/such/warren.toml"};
    expect(WARREN_NO, "/no/such/warren.toml", "check", 3, no_config);

    expect(WARREN_USAGE, "unknown operation", "check", 1, good);
    expect(WARREN_USAGE, "unknown operation", "check", 3, NULL);
    expect(WARREN_USAGE, "unknown operation", NULL, 0, NULL);
    expect(WARREN_USAGE, "unknown operation", "slurm.setup", 1, good);
    assert(warren_call("check", 3, good, NULL) == WARREN_OK);
    warren_free(NULL);

    puts("ok");
    return 0;
}
