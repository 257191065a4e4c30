//! Holds all that is pinned against `layout.txt`.

extern crate std;

use core::{array, mem::offset_of};
use std::{format, string::String, vec, vec::Vec};

use super::{
    LAYOUT_VERSION, ban::*, bucket::*, compiled_policy::*, connection::*, counters::*, cpu::*,
    defence::*, flows::*, id::Id, key::*, measurement::*, notice::*, quota::*, state::*, tally::*,
    trie::*,
};

/// The size of each type, and the offset of each field. One that is not listed does not compile.
macro_rules! records {
    ($($record:ident { $($field:ident)* })*) => {
        vec![$({
            let _ = |$record { $($field: _),* }: $record| ();
            let offsets = [$(format!("{} {}", stringify!($field), offset_of!($record, $field))),*];
            format!("{} {}: {}", stringify!($record), size_of::<$record>(), offsets.join(", "))
        }),*]
    };
}

/// Constants or variants, a line for each owner.
macro_rules! numbers {
    ($($owner:ident { $($name:ident)* })*) => {
        vec![$({
            let values = [$(format!("{} {:?}", stringify!($name), $owner::$name as u64)),*];
            format!("{}: {}", stringify!($owner), values.join(", "))
        }),*]
    };
}

macro_rules! values {
    ($($value:expr),* $(,)?) => {
        vec![$(format!("{} = {:x?}", stringify!($value), $value)),*]
    };
}

fn records() -> Vec<String> {
    records! {
        Limit { capacity unit_ticks unit_fraction per_byte per_segment }
        Limits { rate ceiling revision reserved }
        Bucket { tag empty_at second stamp passed dropped }
        Burst { at floor flow lead lasted }
        Tally { packets bytes }
        Streak { tag dropped }
        Key { src dst fields }
        Mask { v4 fields src6 dst6 }
        Set { buckets labels }
        Notice { topic side subject key }
        Allowance { amount per_byte per_segment length schedule ends }
        Usage { period used granted schedule }
        QuotaSet { tags usages labels proposal reserved }
        Ownership { id revision revised_at }
        RuleState { bucket node ownership quota_keys usage }
        PoolState { bucket node ownership signals burst cut flood part }
        Part { own_stretch borrowed_stretch borrowed_until charged reserved }
        Node { tag empty_at last_departure codel share }
        Share { stretch steered_at contended congested_until }
        CpuState { streak clock reserved own pools }
        CachedClock { reading tick uses_left in_a_row }
        PendingCharge { tag at credit passed place price }
        HostState { quota_keys enforced_quota_keys download_directions unused watched link_control bans retired }
        ConnectionSet { entries streams meters }
        Entry { tag status }
        Status { seen sequence mss options phase }
        Exchange { seen lower_at higher_at flags phase }
        Stream { handshake pace review sequence window probe granted_until watch }
        Handshake { start mss options longest }
        Pace { cost level growth flags }
        Review { at hook unclaimed }
        Sequence { acknowledged edge }
        Window { limit round_trip pause flags }
        Probe { edge at }
        Meter { newest timer holes segments }
        Watch { owner hook least }
        Newest { end at }
        Timer { number at }
        Holes { dropped missing start at }
        Measurement { owners value peer at }
        RoundTrip { time least flags }
        Ring { written reserved extra_pause spare records }
        FragmentSlot { check value }
        Header {
            rule_slots actions entries subscribers catch_all catch_all_actions secret tested
            cache_salt axes rows chunks chunks_per_row terms stages quota_order quota_keys
            quota_keys_per_rule levels node_sets flags
        }
        CompiledEntry { id slot action }
        CompiledAction { flags stages limits scope scope_salt }
        Stages { paths membership depth overhead flags then quota ban source_sets defender credits reserved challenge_cost }
        Level { limits band membership overcommit slot shed_above priority flags class promised reserved }
        Membership { unit_at_minimum window weight }
        Axis { nodes len mask asked_by }
        TrieNode { high base shape cells }
        FloodState { gauge signatures }
        Gauge { flooded_until unproven reserves unused demand admitted }
        Signature { until sizes group mask value }
        Defender { tallies challenges reserved sample_one_in learned_costs spare }
        FloodTables { gauges reply_budgets challenging_until reserved samples samples_taken }
        Sample { key taken_at origin shape headers }
        SampleOrigin { slot tally group is_observed }
        SampleShape { frame_len ip_offset captured }
        Prefix { family network_kind network_high len network_low address }
        Ban { since until rule dropped }
        BanIndex { marks lengths filters unreported reserved }
        BanTerms { within lasts drops verdicts lengths }
    }
}

fn numbers() -> Vec<String> {
    use super::{ban, compiled_policy, connection, counters, defence, flows, quota, state, time};
    numbers! {
        Verdict { Pass Overflow Denied TableFull Early Pool Shed QuotaSpent QuotaTooSmall Banned }
        HostCounter { Unmatched Exempt Malformed Evicted NoQuotaSlot FailedReload LostEvent Banned NoBanSlot Connection OneWay NoConnectionSlot Challenge Proof }
        Topic { Limited Shedding QuotaLow QuotaSpent }
        Cause { Cpu Flows Injected }
        Revision { QUEUE OBSERVED CEILING }
        Stamp { LIMITED CLAMPED COST_SHIFT }
        Usage { SPENT IN_PACKETS OBSERVED FLAG_BITS COUNT_BITS }
        QuotaSet { ENTERING }
        Header { CONNECTIONS STACKED_INTERFACES METADATA TUNNELS MARKS CGROUPS_IN CGROUPS_OUT TESTS_VNI TESTS_LENGTH }
        CompiledAction {
            DROP STAGED OBSERVE PER_FLOW SUBSCRIBER BATCHABLE DELAY ECN EARLY_DROP QUOTA FAIR
            NAMES_TRANSPORT POOL PASS DEFENDED BANS PER_VNI PER_CGROUP CLAMPS FAIR_IF_CLAMPED CURBS_BURSTS
            MEASURED ADAPTS BURSTS SUSPENDED
        }
        Stages { DROPS_WITHOUT_SLOT WAITS_FOR_SHARE WAITS_IN_LINE LEARNS }
        Level { FAIR QUEUE GUARDED SHARED CURBS_BURSTS }
        Rank { Suspect ReturningSuspect Stranger Returning Regular Established LongStanding Proven }
        Class { Peacetime Flood Proven }
        Reach { Address Prefix Total }
        TrieNode { LOW LEAF LAST_CELL_SHIFT FIRST_CHILD }
        Origin { Manual Automatic }
        Network { VLAN VNI }
        PendingCharge { IN_TABLE }
        Status { CLOSED SYN_SENT SYN_RECEIVED ESTABLISHED UNANSWERED FROM_HIGHER COMPLETED EXCHANGE }
        Exchange { SENT CONTINUED ONE_WAY }
        Handshake { ENDED }
        Pace { PAUSE WITHHOLD BACKLOG CUT SHALLOW EVEN_GROWTH }
        Window { LOWERED PAUSED TOO_NEAR WITHHELD OUTLIER }
        Timer { IDLE DATA HANDSHAKE TIMESTAMP }
        Fate { New Dropped LostBefore LostBeyond Reordered }
        RoundTrip { AT_MOST MARK }
        option { SCALE HAS_SCALE SACK UNTOUCHABLE LINUX }
        connection { CONNECTION_SETS_PER_PAGE MAX_CONNECTION_PAGES }
        ban { STRIKE_PAGES FILTER_WORDS }
        defence { SOURCE_SETS_PER_PAGE MAX_SOURCE_PAGES }
        family { UNKNOWN V4 V6 }
        traits { OPENING_SYN LATER_FRAGMENT EGRESS }
        axis { SRC DST FIRST_FIELD VNI CGROUP FIRST_MARK OWNER OWNER_FILE_SHIFT FILES CGROUP_NAMES TUNNELS WHILE_SUSPENDED }
        tunnel { VXLAN GENEVE GRE IPIP GTP }
        compiled_policy { BLOCKS_PER_PAGE MAX_POLICY_PAGES TERMS_PER_CHUNK NONE }
        counters { COUNTERS_PER_LINE MAX_PLANES }
        flows { WAYS }
        quota { SLOTS KNOWN_ENDS }
        state {
            SLOTS_PER_PAGE MAX_PAGES POOLS_PER_PAGE MAX_POOL_PAGES NODE_SETS_PER_PAGE MAX_NODE_PAGES
            FRAGMENT_SLOTS
        }
        time { TICKS_PER_NS }
    }
}

/// The ids, the hashes and the fields of a key are those of layout 1, which its migration counts on.
fn values() -> Vec<String> {
    let secret = Secret(array::from_fn(|n| [1, 2].map(|half| scramble(2 * n as u64 + half))));
    let [v4, v6] = [family::V4, family::V6].map(|family| {
        let mut key = Key { src: [1 << 60, 2], dst: [3 << 50, 4], fields: [0; 2] };
        key.mark(Field::FAMILY, family);
        key.fill(Field::DPORT, 53);
        key
    });
    let bits = |field: Field| {
        let mut key = Key::default();
        key.mark(field, field.all_ones());
        key.fields
    };
    let rate = Limit { capacity: 123_456_789, unit_ticks: 128, per_byte: 1, ..Limit::default() };
    let tag = Tag(0x1234_5678_9abc_def6);
    values![
        [size_of::<CounterLine>(), size_of::<NodeSet>(), size_of::<Block>()],
        [
            Counter::WOULD_DROP.0,
            Counter::UNTRACKED.0,
            Counter::MARKED.0,
            Counter::CLAMPED.0,
            Counter::UNCLAMPED.0,
            Counter::POOL_WOULD_DROP.0
        ],
        axis::FIELDS.map(bits),
        [Field::FAMILY, Field::OWNER, Field::HAS_VNI].map(bits),
        [Field::TTL, Field::KIND].map(bits),
        [axis::TTL, axis::KIND, axis::LENGTH].map(axis::place),
        [Id::of_rule("a").0, Id::of_subscriber("a").0, Id::of_pool("a").0],
        [v4, v6].map(|key| secret.hash(&key, &Mask::FLOW, 7)),
        (Tag::new(6, true).0, tag.set_among(1000), tag.way(0)),
        Limits::new(rate, Limit::default(), 0).revision,
        Limits::new(rate, rate, Revision::QUEUE).revision,
        Stamp::upper_half(1 << 20, Stamp::LIMITED),
        Period::new(0xabcdef, true, 5),
        Signal::new(0x1234, 0xabcdef),
        Cut::new(0x1234, 0xabcdef << 16),
        Owner::new(5, super::side::Side::Out, true),
        Segments(0).plus(Fate::LostBefore, 3),
        Generation(3).place_of(1000),
        Prefix::new(2, [1 << 61, 5 << 32], 96).in_filter(1),
        [32, 33, 129, 1025].map(summary_shift),
    ]
}

#[test]
fn the_layout_is_that_of_its_version() {
    let now = [vec![format!("version {LAYOUT_VERSION}")], records(), numbers(), values()].concat();
    let now = now.join("\n") + "\n";
    let held = include_str!("layout.txt");
    let changed = Vec::from_iter(now.lines().filter(|line| !held.lines().any(|it| it == *line)));
    assert!(
        now == held,
        "The pinned layout has changed:\n{changed:#?}\nThat needs a new LAYOUT_VERSION and a \
         migration from the last release. Then make this the text of layout.txt:\n{now}"
    );
}
