# shellcheck shell=sh
# For /etc/profile.d. It is Flux's own default format, with a column that appears only if a copy-out has failed.
[ -n "${FLUX_JOBS_FORMAT_DEFAULT:-}" ] ||
    export FLUX_JOBS_FORMAT_DEFAULT='{id.f58:>12} ?:{queue:<8.8} +:{username:<8} {name:<10.10+} {status_abbrev:>2.2} ?:{user.rabbit_error:<17} {ntasks:>6} {nnodes:>6h} {contextual_time!F:>8h} {contextual_info}'
