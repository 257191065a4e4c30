use serde_json::json;
use shaper_datapath::host::boot_id;
use shaper_policy::syntax::files::Missing;

use super::*;

/// As the first release saved it, less the boot's id.
const RELEASED: &str = r#"{"version":1,"boot":"BOOT","layers":{"origin":"cfc069c950be1d63ae60a6688c408f04","policy":{"daemon":{"max_flows":262144,"on_exit":"detach","metrics_per_subscriber":false,"max_quota_keys":100000,"on_quota_table_full":"pass"},"interface":[{"name":"eth*","hook":"auto"}],"pool":[{"name":"p","rate":"1 Gbit/s"}],"rule":[{"name":"a","src":["10.0.0.0/8","2001:db8::/32"],"dport":[80,"1000-2000"],"per":"src","rate":"1 Mbit/s","capacity":"200 ms","pool":"p","quota":"1 GB/day"}]},"files":{},"temporary":[{"name":"a","patch":{"rate":"2 Mbit/s"},"files":{},"until":{"secs":4900,"nanos":348129086}}]},"fallback":null,"last_command":null}"#;
/// What it had been started with.
const STARTED_WITH: &str = "
    [[interface]]\nname = 'eth*'
    [[pool]]\nname = 'p'\nrate = '1gbit'
    [[rule]]\nname = 'a'\nsrc = ['10.0.0.0/8', '2001:db8::/32']\ndport = '80,1000-2000'
    per = 'src'\nrate = '1mbit'\ncapacity = '200ms'\npool = 'p'\nquota = '1GB/day'";

fn policy(text: &str, files: Json) -> Policy {
    let source: Source = serde_json::from_value(json!({"text": text, "files": files})).unwrap();
    source.check(Missing::Refuse).unwrap().0
}

#[test]
fn a_restart_from_the_same_file_takes_over_from_the_first_release() {
    let folder = tempfile::tempdir().unwrap();
    let store = PolicyStore::new(folder.path());
    fs::create_dir(&store.folder).unwrap();
    fs::write(store.folder.join(STATE), RELEASED.replace("BOOT", &boot_id().unwrap())).unwrap();
    let origin = digest(&policy(STARTED_WITH, json!({})));
    let saved = store.load(&Files::default()).unwrap().unwrap();
    assert_eq!(saved.origin, origin);
    let desired = saved.desired.unwrap();
    assert_eq!(json!(desired.policy().rules[0].fields)["rate"], "2 Mbit/s");
}

#[test]
fn any_damage_is_refused_and_the_next_save_mends_it() {
    let folder = tempfile::tempdir().unwrap();
    let text = "[[interface]]\nname = 'a'\n[[rule]]\nname = 'a'\nsrc_file = 'ban'\naction = 'drop'";
    let desired = DesiredState::new("", policy(text, json!({"ban": "10.0.0.1\n10.0.0.2\n"})));
    let store = || PolicyStore::new(folder.path());
    let save = || store().prepare(&desired).unwrap().commit().unwrap();
    let restore = || store().load(&Files::default())?.map(|saved| saved.desired).transpose();
    save();
    for path in Vec::from_iter(names(&store().folder).map(|name| store().folder.join(name))) {
        let whole = fs::read(&path).unwrap();
        let flipped =
            (0..whole.len()).flat_map(|place| [(place, 1), (place, 3)]).map(|(place, bits)| {
                let mut bytes = whole.clone();
                bytes[place] ^= bits;
                bytes
            });
        for damaged in flipped.chain([whole[..9].to_vec()]) {
            fs::write(&path, &damaged).unwrap();
            assert!(restore().is_err(), "{}", String::from_utf8_lossy(&damaged));
        }
        save();
        assert!(restore().unwrap().is_some());
    }
}

#[test]
fn a_deadline_goes_by_the_wall_clock_only_across_a_reboot() {
    let at = |boot, uptime, wall| Clock {
        boot,
        ticks: ticks_in(Duration::from_secs(uptime)),
        wall: Timestamp::from_second(wall).unwrap(),
    };
    let until = |now| at(1, 1000, 5000).carry(Duration::from_secs(1600), now).as_secs();
    assert_eq!([at(1, 1100, 9999), at(2, 30, 5100), at(2, 30, 9999)].map(until), [1600, 530, 30]);
}
