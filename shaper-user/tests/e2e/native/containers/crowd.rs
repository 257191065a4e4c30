//! Many containers at once.

use std::{fs, thread};

use shaper_lab::{containers::Pod, net::Namespace};

use super::{NO_INTERFACE, containers, names, passed_of_20, pod, start, towards};

fn side_by_side<T: Send>(pods: &[Pod], work: impl Fn(&Pod) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let threads = Vec::from_iter(pods.iter().map(|pod| scope.spawn(|| work(pod))));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[test]
#[ignore = "needs root and a quiet machine"]
fn two_hundred_and_fifty_come_and_go_side_by_side() {
    shaper_lab::allow_many_files();
    let host = Namespace::create();
    let (shaper, runtime) = start(&host, NO_INTERFACE);
    let pods = Vec::from_iter((0..250).map(|number| pod(&format!("{number:03}"))));
    let assert_limited = |pods: &[Pod], results: &[_]| {
        let mut names = names(&shaper);
        names.sort();
        assert_eq!(names, Vec::from_iter(pods.iter().map(|pod| format!("shop/{}", pod.name))));
        assert!(containers(&shaper).iter().all(|it| it["error"].is_null()));
        for ((pod, result), name) in pods.iter().zip(results).zip(&names) {
            assert_eq!(passed_of_20(&shaper, name, &towards(&host, pod, result)), 10, "{name}");
        }
    };
    assert_limited(&pods, &side_by_side(&pods, |pod| runtime.add(pod)));

    let (leaving, returning) = pods.split_at(200);
    let results = thread::scope(|scope| {
        scope.spawn(|| side_by_side(leaving, |pod| runtime.del(pod)));
        side_by_side(returning, |pod| {
            runtime.del(pod);
            runtime.add(pod)
        })
    });
    // An address that is used again must not lead to its last owner.
    host.ip("neighbour flush dev cni0");
    assert_limited(returning, &results);

    side_by_side(returning, |pod| runtime.del(pod));
    assert!(containers(&shaper).is_empty());
    assert_eq!(host.run("ip -oneline link show").lines().count(), ["lo", "cni0"].len());
    let files = |folder| fs::read_dir(shaper.path(folder)).unwrap().flatten();
    assert_eq!(files("run/bpf/links").count(), 0);
    assert!(files("run").all(|file| !file.file_name().to_string_lossy().contains('-')));
    assert!(!shaper.log().contains("ERROR"), "{}", shaper.log());
}
