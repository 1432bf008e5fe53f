-- Loads Warren in every Flux job shell. Install it in the shell's lua.d directory.

plugin.load({ file = "/usr/lib/warren/libwarren.so" })
