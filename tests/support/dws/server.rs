//! The real etcd and kube-apiserver, on loopback.

use std::fs::{self, File, Permissions};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{Client, wait_for};

pub const STAND_IN: &str = "stand-in";
pub const WARREN: &str = "warren";
pub const USERS: [&str; 3] = ["admin", STAND_IN, WARREN];

/// Groups that nothing here uses, each of which would cost watch caches and start-up time.
const UNUSED_GROUPS: &str = "apps/v1=false,autoscaling/v1=false,autoscaling/v2=false,batch/v1=false,\
    certificates.k8s.io/v1=false,events.k8s.io/v1=false,policy/v1=false,resource.k8s.io/v1=false";

pub struct Server {
    api: Mutex<Option<Process>>,
    _etcd: Process,
    program: PathBuf,
    port: u16,
    etcd_url: String,
    home: TempDir,
}

impl Server {
    /// `None` if the programs are not there.
    pub fn start() -> Option<Self> {
        let (program, etcd) = (find("kube-apiserver")?, find("etcd")?);
        let home = tempfile::Builder::new().prefix("warren-dws-").tempdir().unwrap();
        fs::set_permissions(&home, Permissions::from_mode(0o755)).unwrap();
        let [port, client_port, peer_port] = free_ports();
        let [etcd_url, peer_url] = [client_port, peer_port].map(|port| format!("http://127.0.0.1:{port}"));
        let arguments = [
            format!("--listen-client-urls={etcd_url}"),
            format!("--advertise-client-urls={etcd_url}"),
            format!("--listen-peer-urls={peer_url}"),
            format!("--initial-advertise-peer-urls={peer_url}"),
            format!("--initial-cluster=default={peer_url}"),
            "--heartbeat-interval=10".into(),
            "--election-timeout=100".into(),
            "--unsafe-no-fsync".into(),
        ];
        let etcd = Process::start(&etcd, &arguments, home.path(), Some(home.path()));
        let server = Self { api: Mutex::new(None), _etcd: etcd, program, port, etcd_url, home };
        server.write_settings();
        server.restart_api();
        Some(server)
    }

    fn write_settings(&self) {
        let write = |path: PathBuf, text: String, mode| {
            fs::write(&path, text).unwrap();
            fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
        };
        let url = format!("https://127.0.0.1:{}", self.port);
        let mut tokens = String::new();
        for user in USERS {
            let token = format!("{:032x}", fastrand::u128(..));
            let (group, mode) = if user == WARREN { (WARREN, 0o644) } else { ("system:masters", 0o600) };
            tokens += &format!("{token},{user},{user},{group}\n");
            let cluster = json!({ "server": url, "certificate-authority": self.certificate() });
            write(self.kubeconfig(user), kubeconfig_for(cluster, json!({ "token": token })), mode);
        }
        let authority = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=clients \
            -keyout client-ca.key -out client-ca.crt";
        openssl(self.home(), authority);
        write(self.home.path().join("tokens.csv"), tokens, 0o600);
        let rule = json!({ "level": "Metadata", "users": [WARREN], "omitStages": ["ResponseStarted", "ResponseComplete"] });
        let policy = json!({ "apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": [rule] });
        write(self.home.path().join("audit.json"), policy.to_string(), 0o600);
    }

    pub fn home(&self) -> &Path {
        self.home.path()
    }

    pub fn kubeconfig(&self, user: &str) -> PathBuf {
        self.home.path().join(format!("{user}.kubeconfig"))
    }

    /// The server makes it at its first start, for 127.0.0.1. Its authority follows it in the file.
    pub fn certificate(&self) -> PathBuf {
        self.home.path().join("apiserver.crt")
    }

    pub fn key(&self) -> PathBuf {
        self.home.path().join("apiserver.key")
    }

    pub fn audit_log(&self) -> PathBuf {
        self.home.path().join("audit.log")
    }

    pub fn stop_api(&self) {
        *self.api.lock().unwrap() = None;
    }

    pub fn restart_api(&self) {
        self.stop_api();
        let fixed = "--bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none \
            --service-cluster-ip-range=10.0.0.0/24 --cert-dir=. --token-auth-file=tokens.csv \
            --client-ca-file=client-ca.crt --authorization-mode=RBAC --service-account-issuer=https://127.0.0.1 \
            --service-account-key-file=apiserver.key --service-account-signing-key-file=apiserver.key \
            --disable-admission-plugins=ServiceAccount --enable-priority-and-fairness=false --profiling=false \
            --audit-policy-file=audit.json --audit-log-path=audit.log --audit-log-maxsize=10000";
        let mut arguments: Vec<String> = fixed.split_whitespace().map(str::to_owned).collect();
        arguments.push(format!("--secure-port={}", self.port));
        arguments.push(format!("--etcd-servers={}", self.etcd_url));
        arguments.push(format!("--runtime-config={UNUSED_GROUPS}"));
        let mut api = Process::start(&self.program, &arguments, self.home.path(), None);
        wait_for("the API server's certificate", || api.is_running_and(self.key().exists()));
        let admin = Client::new(&self.kubeconfig("admin"));
        let is_ready = || admin.send("GET", "/readyz", "", Vec::new()).is_ok_and(|(code, _)| code == 200);
        wait_for("the API server", || api.is_running_and(is_ready()));
        *self.api.lock().unwrap() = Some(api);
    }
}

/// Runs it in a directory, and gives what it prints.
pub fn openssl(directory: &Path, arguments: &str) -> String {
    let output =
        Command::new("openssl").args(arguments.split_whitespace()).current_dir(directory).output().unwrap();
    assert!(output.status.success(), "openssl {arguments}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

pub fn kubeconfig_for(cluster: Value, user: Value) -> String {
    let kubeconfig = json!({
        "apiVersion": "v1", "kind": "Config", "current-context": "test",
        "clusters": [{ "name": "test", "cluster": cluster }],
        "users": [{ "name": "test", "user": user }],
        "contexts": [{ "name": "test", "context": { "cluster": "test", "user": "test" } }],
    });
    serde_yaml_ng::to_string(&kubeconfig).unwrap()
}

fn find(program: &str) -> Option<PathBuf> {
    let given = std::env::var_os("KUBEBUILDER_ASSETS").map(|directory| Path::new(&directory).join(program));
    given.and_then(|path| path.canonicalize().ok()).or_else(|| which::which(program).ok())
}

/// From below the range that the kernel deals out, so that a port stays free while its server is stopped.
fn free_ports<const N: usize>() -> [u16; N] {
    let mut sockets =
        std::iter::repeat_with(|| TcpListener::bind(("127.0.0.1", fastrand::u16(20_000..32_000))));
    let held: [TcpListener; N] = std::array::from_fn(|_| sockets.find_map(Result::ok).unwrap());
    held.map(|socket| socket.local_addr().unwrap().port())
}

/// A child that is killed when its standard input closes: on drop, or however this process ends.
struct Process {
    child: Child,
    log: PathBuf,
}

impl Process {
    fn start(program: &Path, arguments: &[String], home: &Path, remove_after: Option<&Path>) -> Self {
        const TETHER: &str = r#"exec 3<&0
            (trap "" HUP TERM; read -r _ <&3; kill -9 $$; [ -z "$LITTER" ] || { sleep 1; rm -rf -- "$LITTER"; }) &
            exec "$@""#;
        let log = home.join(program.file_name().unwrap()).with_extension("log");
        let output = File::create(&log).unwrap();
        let mut command = Command::new("/bin/sh");
        command.args(["-c", TETHER, "tether"]).arg(program).args(arguments).current_dir(home);
        command.env_clear().env("PATH", "/usr/bin:/bin").envs(remove_after.map(|path| ("LITTER", path)));
        // Collecting garbage less often halves the servers' time, for memory that tests can spare.
        command.env("GOGC", "400").env("GOMEMLIMIT", "1500MiB");
        command.stdin(Stdio::piped()).stdout(output.try_clone().unwrap()).stderr(output);
        Self { child: command.spawn().unwrap(), log }
    }

    fn is_running_and(&mut self, condition: bool) -> Option<()> {
        if let Some(status) = self.child.try_wait().unwrap() {
            panic!("a server ended with {status}:\n{}", fs::read_to_string(&self.log).unwrap_or_default());
        }
        condition.then_some(())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Waiting closes the standard input first.
        let _ = self.child.wait();
    }
}
