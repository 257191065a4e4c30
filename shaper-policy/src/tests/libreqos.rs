//! The files of LibreQoS, in each layout that it has had.

use super::*;

const BOTH: &str = "[[subscribers]]\nfile = 'rows'\nnetwork = 'net'";
const HEADER: &str = "Circuit ID,Circuit Name,Device ID,Device Name,Parent Node,MAC,IPv4,IPv6,\
    Download Min Mbps,Upload Min Mbps,Download Max Mbps,Upload Max Mbps,Comment";
const NETWORK: &str = r#"{
  "Hill": {"downloadBandwidthMbps": 900, "uploadBandwidthMbps": 300, "type": "site", "children": {
    "East": {"virtual": true, "downloadBandwidthMbps": 1, "children": {
      "Mast": {"id": "m1", "downloadBandwidthMbps": 80.5, "uploadBandwidthMbps": "20"}}}}},
  "Spare": {"type": "Virtual"}
}"#;
const UNUSED: &[&str] = &["note: columns not used"];

fn with_rows(rows: &str) -> Policy {
    policy_with(BOTH, &[("rows", rows), ("net", NETWORK)])
}

fn described(policy: &Policy) -> Vec<String> {
    let all = policy.roster.subscribers.iter().enumerate().map(|(index, it)| {
        let fields = policy.subscriber(index).fields;
        let rates = [fields.min_download, fields.min_upload, fields.download, fields.upload];
        let rates = rates.map(|rate| rate.map_or(0.0, |rate| rate.per_second() / 125_000.0));
        let (circuit, pool) = (it.circuit.clone(), fields.pool.clone().map(|pool| pool.0));
        let [circuit, pool] = [circuit, pool].map(Option::unwrap_or_default);
        format!("{}|{circuit}|{}|{pool}|{rates:?}", it.name, it.addresses[0])
    });
    all.collect()
}

#[test]
fn every_layout_is_read() {
    let whole = "7|Mill|10.0.0.1|Mast|[2.0, 0.5, 50.0, 10.0]";
    let with_ids = HEADER.replace("Node,", "Node,Parent Node ID,Anchor Node ID,");
    let hosts = "ID,AP,MAC,Hostname,IPv4,IPv6,Download Min,Upload Min,Download Max,Upload Max";
    for (header, row, expected) in [
        (
            "ID,Hostname,IPv4,IPv6,Download,Upload",
            ",Mill,10.0.0.1,,50,10",
            "Mill|Mill|10.0.0.1||[0.0, 0.0, 50.0, 10.0]",
        ),
        (
            "ID,AP,MAC,Hostname,IPv4,IPv6,Download,Upload",
            "7,Mast,,Mill,10.0.0.1,,50,10",
            "7|Mill|10.0.0.1|Mast|[0.0, 0.0, 50.0, 10.0]",
        ),
        (hosts, "7,Mast,,Mill,10.0.0.1,,2,0.5,50,10", whole),
        (
            &HEADER.replace(" Mbps", "").replace(",Comment", ""),
            "7,Mill,1,d,Mast,,10.0.0.1,,2,0.5,50,10",
            whole,
        ),
        (&format!("#start\n{HEADER}"), "7,Mill,1,d,Mast,,10.0.0.1,,2,0.5,50,10,\n#end", whole),
        (&format!("{HEADER},sqm"), "7,Mill,1,d,Mast,,10.0.0.1,,2,0.5,50,10,", whole),
        (
            &format!("{HEADER},sqm"),
            "7,Mill,1,d,Mast,,10.0.0.1,,2,0.5,50,10,one, two,cake/none",
            whole,
        ),
        (&with_ids, "7,Mill,1,d,Renamed,m1,a,,10.0.0.1,,2,0.5,50,10,,cake", whole),
        (
            &HEADER.to_lowercase().replace(' ', "_"),
            "7,Mill,1,d,Mast,,10.0.0.1,,2,0.5,50,10,",
            whole,
        ),
    ] {
        assert_eq!(described(&with_rows(&format!("{header}\n{row}"))), [expected], "{header}");
    }
}

#[test]
fn rows_with_no_id_are_circuits_of_their_own() {
    let rows = format!(
        "{HEADER}\n,Mill,,,,,10.0.0.1,,,,5,1,\n,Mill,,,,,10.0.0.2,,,,9,1,\n,,,,,,10.0.0.3,,,,9,1,"
    );
    let names = Vec::from_iter(with_rows(&rows).entries().map(|it| it.name.to_owned()));
    assert_eq!(names, ["Mill", "Mill (10.0.0.2)", "10.0.0.3"]);
}

#[test]
fn cells_that_may_have_moved_are_refused_and_other_uneven_rows_are_named() {
    let rows = format!(
        "{HEADER}
1,a,,,Mast,10.0.0.1,,1,1,50,10,
2,b,,,Mast,,10.0.0.2,,1,50,10,
3,Mill, Lane,,,Mast,,10.0.0.3,,1,1,50,10,
4,d,,,Mast,,10.0.0.4,10.0.0.5,,1,1,50,10,note
5,e,,,Mast,,10.0.0.6,,1,1,50,10
6,f,,,Mast,,10.0.0.7,,1,1,50,10
7,g,,,Mast,,10.0.0.8,,1,1,50,10,42,
8,h,,,Mast,,10.0.0.9,,1,50,10,2024"
    );
    let expected: &[&[&str]] = &[
        UNUSED,
        &[":2: error", "only 12 of the header's 13 cells", "wrong columns"],
        &[":3: error", "Upload Max Mbps is empty"],
        &[":4: error", "more cells"],
        &[":5: error", "more cells"],
        &[":6: warning", "lacking the last, `Comment`", "line 7"],
        &[":9: error", "minimum upload, 50 Mbit/s, is above its download"],
    ];
    assert_problems(
        &format!("{BOTH}\nrate = '1mbit'"),
        &[("rows", &rows), ("net", NETWORK)],
        expected,
    );

    let (sections, rows) =
        (format!("{TABLE}\nrate = '1mbit'"), "name,mac,ip,upload\na,,10.0.0.1\nb,10.0.0.2");
    assert_problems(
        &sections,
        &[("rows", rows)],
        &[&[":2: warning", "`upload`"], &[":3: error", "mac is `10.0.0.2`"]],
    );
    let saved = source(&format!("interface = [{{ name = 'a' }}]\n{sections}"), &[("rows", rows)]);
    assert_eq!(saved.restore().unwrap().roster.count(), 2);
}

#[test]
fn nodes_become_pools_and_virtual_ones_pass_their_members_up() {
    let rows = ["East", "Spare", "Mats", "none", "core"].into_iter().zip(1..);
    let rows = rows.map(|(node, n)| format!("\n{n},,,,{node},,10.0.0.{n},,0,,5,1,"));
    let files = [("rows", &*format!("{HEADER}{}", String::from_iter(rows))), ("net", NETWORK)];
    let sections = format!(
        "pool = [{{ name = 'core', rate = '1gbit' }}, {{ name = 'Mast', upload = '9mbit' }}]\n{BOTH}\npool = 'core'"
    );
    let policy = policy_with(&sections, &files);
    let pools = policy.pools.iter().map(|it| json!([it.name, it.parent(), it.rates]));
    let expected = json!([
        ["core", null, ["1 Gbit/s", "1 Gbit/s"]],
        ["Hill", "core", ["900 Mbit/s", "300 Mbit/s"]],
        ["Mast", "Hill", ["80.5 Mbit/s", "9 Mbit/s"]],
    ]);
    assert_eq!(serde_json::Value::from_iter(pools), expected);
    let pools = Vec::from_iter(policy.entries().map(|it| it.fields.pool.clone().unwrap().0));
    assert_eq!(pools, ["Hill", "core", "core", "core", "core"]);
    assert_problems(
        &sections,
        &files,
        &[UNUSED, &["/rows:4: warning", "`Mats` is unknown", "did you mean `Mast`"]],
    );
}

#[test]
fn a_node_that_is_changed_live_prints_only_what_differs() {
    let policy = with_rows(HEADER);
    assert_eq!(json!(policy).get("pool"), None);
    for (patch, printed) in [
        (
            json!({"download": "70mbit", "weight": 2}),
            json!([{"name": "Mast", "download": "70 Mbit/s", "weight": 2}]),
        ),
        (json!({"rate": "20mbit"}), json!([{"name": "Mast", "download": "20 Mbit/s"}])),
        (json!({"parent": null}), json!(null)),
    ] {
        let (changed, _) =
            policy.set("Mast", &serde_json::from_value(patch).unwrap(), &Files::default()).unwrap();
        assert_eq!(json!(changed)["pool"], printed);
        assert_reads_back(&changed);
    }
}

#[test]
fn faults_in_a_network_name_their_lines() {
    let node =
        |keys: &str| format!(r#"{{"downloadBandwidthMbps": 5, "uploadBandwidthMbps": 5{keys}}}"#);
    let nested = |depth| {
        (0..depth).fold("{}".to_owned(), |inner, n| {
            format!("{{\"n{n}\": {}}}", node(&format!(", \"children\": {inner}")))
        })
    };
    let twice = format!("{{\"a\": {},\n\"a\": {}}}", node(""), node(""));
    let rows = "name,ip,download,upload\na,10.0.0.1,1mbit,1mbit";
    let below = format!("{HEADER}\n1,,,,Mast,,10.0.0.1,,1,1,5,5,");
    assert_problems(BOTH, &[("rows", &below), ("net", "")], &[&["/net:1: error", "no JSON"]]);
    for (network, expected) in [
        ("{\n\"a\": {},\n}", &["/net:3: error", "no JSON"][..]),
        ("[]", &["/net:1: error", "nodes by name"]),
        (&twice, &["/net:2: error", "taken, on line 1"]),
        ("{\n\"a\": 5}", &["/net:2: error", "node `a`", "in braces"]),
        (&nested(9), &["error", "`n0`", "limit of 8"]),
        (
            &format!("{{\"a\": {}}}", node(", \"site\": 1, \"x\": 2")),
            &["/net: note", "not used: site, x"],
        ),
    ] {
        assert_problems(BOTH, &[("rows", rows), ("net", network)], &[expected]);
    }
    let refusal = |network: &str| {
        check(BOTH, &[("rows", rows), ("net", network)])
            .unwrap_err()
            .0
            .iter()
            .map(ToString::to_string)
            .collect::<String>()
    };
    assert!(refusal(&nested(500)).contains("over 32 deep"));
    assert!(
        refusal(r#"{"a": {"downloadBandwidthMbps": -1}}"#)
            .contains("downloadBandwidthMbps is `-1`")
    );
}

#[test]
fn what_the_first_release_left_unused_refuses_no_file() {
    let rows = format!(
        "{HEADER}\n1,a,,,Mast,,10.0.0.1,,60,1,50,10,\n1,a,,,Hill,,10.0.0.2,,60,1,50,10,\n2,b,,,Mast,,10.0.0.3,,n/a,1,50,10,"
    );
    let (files, lowered): (_, &[&str]) =
        ([("rows", &*rows), ("net", NETWORK)], &[":2: warning", "so 50 Mbit/s counts"]);
    let unread: &[&str] = &[":4: warning", "the cell is not used"];
    assert_problems(BOTH, &files, &[UNUSED, lowered, &[":3: warning", "another parent"], unread]);
    let no_network: &[&str] = &[":2: warning", "Parent Node has no effect", "network.json"];
    let [down, up]: [&[&str]; 2] =
        [&["`min_download` has no effect"], &["`min_upload` has no effect"]];
    assert_problems(TABLE, &files, &[UNUSED, lowered, no_network, down, unread, up]);
    let twice = "name,ip,min_upload,Upload Min,Circuit Name,Circuit Name\na,10.0.0.1,,9,x,y";
    assert_problems(
        &format!("{TABLE}\nrate = '1mbit'"),
        &[("rows", twice)],
        &[&["not used: Upload Min, Circuit Name"]],
    );
}

#[test]
fn the_anchor_names_the_node_where_the_parent_does_not() {
    let header = HEADER.replace("Node,", "Node,Parent Node ID,Anchor Node ID,");
    let rows = |nodes: &str| format!("{header}\n7,,,,{nodes},,10.0.0.1,,,,50,10,");
    for (nodes, pool) in
        [(",,m1", "Mast"), ("none,,m1", "Mast"), ("Old,gone,m1", "Mast"), ("Hill,,m1", "Hill")]
    {
        let expected = format!("7||10.0.0.1|{pool}|[0.0, 0.0, 50.0, 10.0]");
        assert_eq!(described(&with_rows(&rows(nodes))), [expected], "{nodes}");
    }
    let files = [("rows", &*rows("none,,m9")), ("net", NETWORK)];
    assert_problems(BOTH, &files, &[UNUSED, &[":2: warning", "`m9` is unknown"]]);
}

#[test]
fn the_first_row_of_a_circuit_gives_its_plan() {
    let rows = format!(
        "{HEADER},quota\n7,,,,,,10.0.0.1,,,,50,10,,\n7,,,,,,10.0.0.2,,,,90,9,,\n7,,,,,,10.0.0.3,,,,50,10,,1GB/day"
    );
    assert_eq!(subscribers(&rows), ["7: 10.0.0.1 10.0.0.2 10.0.0.3: 50 Mbit/s, 10 Mbit/s"]);
    assert_eq!(with_rows(&rows).subscriber(0).fields.quota, None);
    let [rates, quota]: [&[&str]; 2] = [
        &[":3: warning", "other rates at /rows:2"],
        &[":4: warning", "quota or suspension at /rows:2"],
    ];
    assert_problems(TABLE, &[("rows", &rows)], &[UNUSED, rates, quota]);
}

#[test]
fn headings_need_no_spaces_and_numbers_may_have_exponents() {
    let camel = "circuitID,circuitName,deviceID,deviceName,ParentNode,mac,ipv4,ipv6,downloadMin,uploadMin,downloadMax,uploadMax,comment";
    let joined = HEADER.replace(' ', "");
    for header in [camel, &joined, &joined.to_uppercase(), &joined.to_lowercase()] {
        let rows = format!("{header}\n7,Mill,1,d,Mast,,10.0.0.1,,2e0,5.00E-01,2.5E+01,1E1,");
        assert_eq!(
            described(&with_rows(&rows)),
            ["7|Mill|10.0.0.1|Mast|[2.0, 0.5, 25.0, 10.0]"],
            "{header}"
        );
    }
    let rows = "name;ipAddress;downloadRate kB/s;uploadMbps;downloaded\na;10.0.0.1;1,250E+03;2,5E+00 kbit;x";
    assert_eq!(subscribers(rows), ["a: 10.0.0.1: 10 Mbit/s, 2.5 kbit/s"]);
}

#[test]
fn a_saved_file_opens_though_a_column_that_was_unused_now_has_faults() {
    let sections = format!("interface = [{{ name = 'a' }}]\n{TABLE}\nrate = '1mbit'");
    for (rows, download) in [
        ("name,ip,download,downloadMax\na,10.0.0.1,2mbit,9mbit", "2 Mbit/s"),
        ("name,ip,downloadMax\na,10.0.0.1,fast", "1 Mbit/s"),
    ] {
        let saved = source(&sections, &[("rows", rows)]);
        assert!(saved.check(Missing::Refuse).unwrap_err().to_string().contains("downloadMax"));
        let buckets = saved.restore().unwrap().subscriber(0).config.buckets.unwrap();
        assert_eq!(buckets[0].rate.to_string(), download);
    }
}
