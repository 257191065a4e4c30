use super::*;
use crate::syntax::values::items;

fn attempt(text: &str, provenance: Provenance) -> (Option<Addresses>, String) {
    let mut problems = Problems::default();
    let list = read(Path::new("list"), text, provenance, &mut problems);
    (list, problems.0.iter().map(ToString::to_string).collect())
}

fn addresses(nets: &str) -> Addresses {
    Addresses::of(&Vec::from_iter(items(nets).map(|net| net.parse().unwrap())))
}

#[test]
fn lines_are_read_as_their_authors_meant_them() {
    let ipset = "create bad hash:net family inet hashsize 1024 maxelem 65536 comment
add bad 10.0.0.0/24 timeout 60 comment \"nomatch 10.9.9.9\"
create bad6 hash:ip family inet6\nadd bad6 2001:db8::1";
    for (text, meant) in [
        ("::ffff:198.51.100.9", "198.51.100.9"),
        ("::ffff:198.51.100.0/120", "198.51.100.0/24"),
        ("10.0.0.1-10.0.0.4", "10.0.0.1 10.0.0.2/31 10.0.0.4"),
        ("10.0.0.0 - 10.0.0.7 , 000 , Some Net", "10.0.0.0/29"),
        ("2001:db8::-2001:db8::ff", "2001:db8::/120"),
        ("10.0.0.0/255.255.255.0", "10.0.0.0/24"),
        ("10.0.0.0 255.255.0.0", "10.0.0.0/16"),
        ("10.0.0.0 0.0.0.255", "10.0.0.0/24"),
        ("10.0.0.0\t10.0.0.255\t24\t312\tSome Net\tabuse@example.net", "10.0.0.0/24"),
        ("10.0.0.4\t30\n10.0.0.9,0.75\n\"10.0.1.0\",\"3\"", "10.0.0.4 10.0.0.9 10.0.1.0"),
        ("10.0.0.1 ssh scans at 12:00\n10.0.0.3 - spam", "10.0.0.1 10.0.0.3"),
        ("10.0.0.0/24 ; SBL1 10.9.9.9\n// 10.9.9.8\n10.0.2.1#10.9.9.7", "10.0.0.0/24 10.0.2.1"),
        (
            "10.0.0.1;10.0.0.5, 10.0.0.9\r10.0.1.1 2001:db8::1",
            "10.0.0.1 10.0.0.5 10.0.0.9 10.0.1.1 2001:db8::1",
        ),
        (ipset, "10.0.0.0/24 2001:db8::1"),
    ] {
        let (list, said) = attempt(text, Provenance::New);
        assert_eq!((list.map(|it| it.0), &*said), (Some(addresses(meant).0), ""), "{text}");
    }
}

#[test]
fn the_block_of_mapped_addresses_in_a_list_of_bogons_is_not_all_of_ipv4() {
    let (list, _) = attempt("::ffff:0:0/96", Provenance::New);
    assert!(!list.unwrap().0.iter().zip(addresses("0.0.0.0/0").0).any(|(a, b)| a.overlaps(&b)));
}

#[test]
fn a_line_in_doubt_is_refused_by_its_number() {
    for (line, cause) in [
        ("198.51.100.0\t198.51.100.255", "ambiguous"),
        ("198.51.100.0,198.51.101.255,NL", "ambiguous"),
        ("198.51.100.0 24", "ambiguous"),
        ("10.0.0.1 to 10.0.0.9", "ambiguous"),
        ("10.0.0.1 10.0.0.300", "no address"),
        ("10.0.0.0 /24", "no address"),
        ("0.0.0.0 ads.example", "no address"),
        ("10.0.0.0/255.0.255.0", "no address"),
        ("10.0.0.9-10.0.0.1", "no range"),
        ("10.0.0.1-9", "no range"),
        ("10.0.0.1 - 10.0.0.300", "no range"),
        ("10.0.0.1-2001:db8::1", "no range"),
        ("add good 10.0.0.1", "second set"),
        ("add bad 10.0.0.1 nomatch", "`nomatch`"),
        ("add bad 10.0.0.1,tcp:80", "no address"),
        ("create nets hash:ip netmask 24", "`netmask`"),
    ] {
        let (list, said) = attempt(&format!("add bad 10.0.0.0/8\n{line}"), Provenance::New);
        assert!(list.is_none() && said.starts_with("list:2: error"), "{line}: {said}");
        assert!(said.contains(cause), "{said}");
    }
}

#[test]
fn an_empty_list_is_noted() {
    let (list, said) = attempt("# nothing today", Provenance::New);
    assert!(list.is_some() && said.starts_with("list: note: it has no addresses"), "{said}");
}

#[test]
fn other_pairs_are_two_hosts_with_a_warning() {
    for (pair, provenance) in
        [("10.0.0.1 10.0.0.9", Provenance::New), ("10.0.0.0 10.0.0.255", Provenance::Saved)]
    {
        let (list, said) = attempt(pair, provenance);
        assert_eq!(list.unwrap().0, addresses(pair).0);
        assert!(said.contains("warning") && said.contains("ambiguous"), "{said}");
    }
}
