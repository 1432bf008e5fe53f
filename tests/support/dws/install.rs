//! What a site's installation of DWS consists of: the kinds, the role and the machine.

use std::path::Path;

use serde_json::{Value, json};

use super::client::{Client, DWS, GROUP, NNF, dws_path, items};
use super::server::WARREN;
use super::{Size, wait_for};

pub const DATA_MOVEMENTS: &str = "nnf-dm-system";
/// A node that is wired to no rabbit.
pub const EXTERNAL_NODE: &str = "compute-far";
const DRIVES: u64 = 16;

/// Each kind, its plural, and whether its status is a subresource.
const KINDS: [(&str, &str, bool); 9] = [
    ("Workflow", "workflows", false),
    ("DirectiveBreakdown", "directivebreakdowns", true),
    ("Servers", "servers", true),
    ("Computes", "computes", false),
    ("PersistentStorageInstance", "persistentstorageinstances", true),
    ("Storage", "storages", true),
    ("SystemConfiguration", "systemconfigurations", true),
    ("SystemStatus", "systemstatuses", false),
    ("ClientMount", "clientmounts", true),
];

pub fn install(admin: &Client, size: Size) {
    let dws = KINDS.map(|(kind, plural, has_status)| {
        upstream_definition(plural).unwrap_or_else(|| definition(DWS, kind, plural, has_status))
    });
    let definitions = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";
    for definition in dws.iter().chain([&definition(NNF, "NnfDataMovement", "nnfdatamovements", true)]) {
        admin.post(definitions, definition).unwrap();
    }
    grant_stock_role(admin);
    let nodes = (0..size.rabbits * size.nodes_per_rabbit).map(|node| format!("compute{node}"));
    let rabbits = (0..size.rabbits).map(|rabbit| format!("rabbit{rabbit}"));
    for namespace in nodes.chain(rabbits).chain(["default", DATA_MOVEMENTS, EXTERNAL_NODE].map(String::from))
    {
        admin.ensure("/api/v1/namespaces", &json!({ "metadata": { "name": namespace } })).unwrap();
    }
    let lists = KINDS.map(|(_, plural, _)| format!("/apis/{DWS}/{plural}"));
    for list in lists.iter().chain([&format!("/apis/{NNF}/nnfdatamovements")]) {
        wait_for(list, || admin.get(list).ok());
    }
    build_machine(admin, size);
}

/// HPE's own, where they are to be had, so that the real schemas check what Warren writes.
fn upstream_definition(plural: &str) -> Option<Value> {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("../shared/data/dws-crds");
    let yaml = std::fs::read_to_string(directory.join(format!("{GROUP}_{plural}.yaml"))).ok()?;
    let mut definition: Value = serde_yaml_ng::from_str(&yaml).unwrap();
    let versions = &mut definition["spec"]["versions"];
    *versions = items(versions).iter().filter(|version| version["served"] == true).cloned().collect();
    Some(definition)
}

fn definition(api_version: &str, kind: &str, plural: &str, has_status: bool) -> Value {
    let (group, stored) = api_version.split_once('/').unwrap();
    let older = if group == GROUP { "v1alpha6" } else { "v1alpha10" };
    let versions = [stored, older].map(|name| {
        json!({
            "name": name, "served": true, "storage": name == stored,
            "schema": { "openAPIV3Schema": { "type": "object", "x-kubernetes-preserve-unknown-fields": true } },
            "subresources": { "status": has_status.then(|| json!({})) },
        })
    });
    let names = json!({ "kind": kind, "plural": plural, "singular": kind.to_lowercase() });
    json!({
        "metadata": { "name": format!("{plural}.{group}") },
        "spec": { "group": group, "scope": "Namespaced", "names": names, "versions": versions },
    })
}

fn grant_stock_role(admin: &Client) {
    let rule = |group: &str, resources: &[&str], beyond_reading: &[&str]| {
        let verbs = [&["get", "list", "watch"], beyond_reading].concat();
        json!({ "apiGroups": [group], "resources": resources, "verbs": verbs })
    };
    let rules = [
        rule(GROUP, &["workflows"], &["create", "update", "patch", "delete"]),
        rule(GROUP, &["servers", "computes", "storages", "systemstatuses"], &["update", "patch"]),
        rule(
            GROUP,
            &["directivebreakdowns", "persistentstorageinstances", "systemconfigurations", "clientmounts"],
            &[],
        ),
        rule("nnf.cray.hpe.com", &["nnfdatamovements"], &[]),
        rule("", &["secrets"], &[]),
    ];
    grant(admin, WARREN, None, "nnf-workload-manager", &rules);
    grant(
        admin,
        WARREN,
        Some("default"),
        "nnf-workload-manager-coregrp",
        &[rule("", &["pods", "pods/log"], &[])],
    );
}

/// Gives a user these rules, in one namespace or in all.
pub fn grant(admin: &Client, user: &str, namespace: Option<&str>, name: &str, rules: &[Value]) {
    const RBAC: &str = "rbac.authorization.k8s.io";
    let role = json!({ "metadata": { "name": name }, "rules": rules });
    admin.ensure(&format!("/apis/{RBAC}/v1/clusterroles"), &role).unwrap();
    let binding = json!({
        "metadata": { "name": name },
        "roleRef": { "apiGroup": RBAC, "kind": "ClusterRole", "name": name },
        "subjects": [{ "kind": "User", "name": user }],
    });
    let bindings =
        namespace.map_or("clusterrolebindings".into(), |name| format!("namespaces/{name}/rolebindings"));
    admin.ensure(&format!("/apis/{RBAC}/v1/{bindings}"), &binding).unwrap();
}

fn build_machine(admin: &Client, size: Size) {
    let create = |plural: &str, mut object: Value| {
        object["apiVersion"] = DWS.into();
        admin.post(&dws_path("default", plural), &object).unwrap();
    };
    let mut wiring = Vec::new();
    for rabbit in 0..size.rabbits {
        let name = format!("rabbit{rabbit}");
        let node = |port| format!("compute{}", rabbit * size.nodes_per_rabbit + port);
        let ports = (0..size.nodes_per_rabbit).map(|port| json!({ "name": node(port), "index": port }));
        wiring.push(json!({ "type": "Rabbit", "name": name, "computesAccess": Value::from_iter(ports) }));
        let metadata = json!({ "name": name, "labels": { format!("{GROUP}/storage"): "Rabbit" } });
        create(
            "storages",
            json!({ "kind": "Storage", "metadata": metadata, "spec": { "state": "Enabled" } }),
        );
        let links = (0..size.nodes_per_rabbit).map(|port| json!({ "name": node(port), "status": "Ready" }));
        let drives = (0..DRIVES)
            .map(|drive| json!({ "capacity": (size.capacity + drive) / DRIVES, "status": "Ready" }));
        let status = json!({
            "status": "Ready", "type": "NVMe", "capacity": size.capacity, "devices": Value::from_iter(drives),
            "access": { "protocol": "PCIe", "computes": Value::from_iter(links) },
        });
        admin
            .patch(&dws_path("default", &format!("storages/{name}/status")), &json!({ "status": status }))
            .unwrap();
    }
    let metadata = json!({ "name": "default" });
    let spec = json!({ "portsCooldownInSeconds": 60, "storageNodes": wiring, "externalComputeNodes": [{ "name": EXTERNAL_NODE }] });
    create(
        "systemconfigurations",
        json!({ "kind": "SystemConfiguration", "metadata": metadata, "spec": spec }),
    );
    create(
        "systemstatuses",
        json!({ "kind": "SystemStatus", "metadata": metadata, "data": { "nodes": {} } }),
    );
}
