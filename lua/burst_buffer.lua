-- Warren's burst_buffer/lua script, for Slurm 22.05 to 26.05. It only passes arguments through.
-- Later Slurm releases append arguments to each hook; Warren needs none of them.

---@type string
local library = os.getenv("WARREN_LIBRARY") or "/usr/lib/warren/libwarren.so"

---@param hook string
---@param ... string
---@return integer status
---@return string message
local function call(hook, ...)
    -- Slurm runs this whole script afresh for each hook, so those that do nothing are spared the loading.
    ---@type { call: fun(operation: string, ...: string): boolean, string }
    local warren = assert(package.loadlib(library, "luaopen_warren"))()
    local ok, reply = warren.call("slurm." .. hook, ...)
    for line in select(2, warren.call("log")):gmatch("[^\n]+") do
        slurm.log_info("warren: %s", line)
    end
    return ok and slurm.SUCCESS or slurm.ERROR, reply
end

---@return integer status
local function nothing_to_do()
    return slurm.SUCCESS
end

-- job_submit.lua has admitted the job, Warren counts space itself, and its copies run once nodes are known.
slurm_bb_job_process = nothing_to_do
slurm_bb_pools = nothing_to_do
slurm_bb_real_size = nothing_to_do
slurm_bb_data_in = nothing_to_do
slurm_bb_test_data_in = nothing_to_do
slurm_bb_test_data_out = nothing_to_do
-- data_out follows at once, and waits for this too.
slurm_bb_post_run = nothing_to_do

---@param job_id string
function slurm_bb_setup(job_id)
    return call("setup", job_id)
end

---@param job_id string
---@param script string
---@param path_file string
function slurm_bb_paths(job_id, script, path_file)
    return call("paths", job_id, script, path_file)
end

---@param job_id string
function slurm_bb_pre_run(job_id)
    return call("pre_run", job_id)
end

---@param job_id string
function slurm_bb_data_out(job_id)
    return call("data_out", job_id)
end

---@param job_id string
function slurm_bb_job_teardown(job_id)
    return call("teardown", job_id)
end

---@param ... string
function slurm_bb_get_status(...)
    return call("status", ...)
end
