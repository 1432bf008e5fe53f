//! Generates the table of Flux functions and compiles the Lua shim. Neither needs Flux or Lua installed.

use std::env;
use std::error::Error;
use std::path::PathBuf;

const FLUX_API: &str = "src/host/flux/api.h";
const LUA_SHIM: &str = "src/host/lua_shim.c";

fn main() -> Result<(), Box<dyn Error>> {
    for input in [FLUX_API, LUA_SHIM, "include/warren.h"] {
        println!("cargo::rerun-if-changed={input}");
    }
    bindgen::builder()
        .header(FLUX_API)
        .allowlist_type("warren_flux_table")
        .allowlist_var("WARREN_FLUX_NAMES")
        .derive_debug(false)
        .layout_tests(false)
        .generate()?
        .write_to_file(PathBuf::from(env::var("OUT_DIR")?).join("flux_api.rs"))?;
    cc::Build::new().file(LUA_SHIM).include("include").warnings_into_errors(true).try_compile("lua_shim")?;
    // For the tests that compile C.
    println!("cargo::rustc-env=WARREN_TARGET={}", env::var("TARGET")?);
    // A thread that is finishing a request may outlive the host's dlclose.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    // Every Slurm plugin has a `plugin_version`, and the library writes only to its own.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-Bsymbolic");
    Ok(())
}
