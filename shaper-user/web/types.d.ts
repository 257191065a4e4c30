// The parts of the API's reports that the page reads.

type Child = Node | string | number | null | undefined | false | Child[];
type Query = Record<string, string | number | boolean | null | undefined>;
type Role = "view" | "support" | "admin";
type Kind = "subscriber" | "rule" | "pool";
type Tone = "good" | "warn" | "bad" | "";
type Fields = Record<string, unknown>;
type Speed = { bytes_per_second?: number; packets_per_second?: number };
type Count = { packets: number; bytes: number };
type Traffic = { passing: Count; dropping: Count };
type Session = { name: string; role: Role };
type RoundTrips = { p50_ms: number; p95_ms: number };
type Resends = { segments: number; share: number; by_shaper: number; lost_near: number; lost_far: number };
type Tcp = {
  rtt: { near: RoundTrips | null; far: RoundTrips | null };
  retransmits: Record<string, Resends | null> | null;
};

/** One direction of a subscriber, a rule or a pool. */
type Way = { direction: string; carries?: string };
type Limited = Way & Traffic & { rate: string | null; lowered_to?: Speed; part?: Speed };
type PoolSide = Limited & { name: string; parent: string | null; load: number; offered: Count };
type Level = { name: string; directions: PoolSide[] };
type Branch = Level & Tcp;
type Tree = { pools: Branch[] };

type Temporary = { rule: string; fields: Fields; seconds_left: number };
type Status = {
  uptime_seconds: number;
  version: string;
  interfaces: { name: string; error?: string }[];
  waiting_for: string[];
  subscribers: number;
  temporary: Temporary[];
  confirm_within_seconds: number | null;
  bans: { manual: number; automatic: number };
  attacks: Attack[];
  warnings: { level: string; message: string }[];
};

type LiveRule = Tcp & { bit_rates: [number, number]; stats: { name: string; circuit?: string } };
type Top = { bit_rates: [number, number]; rules: LiveRule[] };

type Quota = {
  key: Fields;
  unit: string;
  allowance: number;
  used: number;
  remaining: number;
  resets_at: string | null;
};
type Subject = Tcp & {
  name: string;
  kind: Kind;
  container: boolean;
  circuit: string | null;
  addresses: string[];
  plan: Fields;
  seconds: number;
  answer: string;
  held_by: { level: string } | null;
  directions: (Limited & { reasons: Record<string, number> })[];
  path: Level[];
  children: Level[];
  child_count: number;
  busiest: (Traffic & { name: string; circuit?: string; direction: string })[];
  flows: { direction: string; key: Fields; passed: Count; dropped: Count }[];
  sampled_flows: { direction: string; key: Fields; share: number }[];
  quotas: Quota[];
  warnings: string[];
};

type Amounts = { direction: string; passed: Count; dropped: Count };
type Period = Tcp & { start: string; end: string; directions: [Amounts, Amounts] };
type Usage = {
  since: string;
  until: string;
  period_seconds: number;
  read_at: string;
  accounts: { directions: [Amounts, Amounts]; periods: Period[] }[];
};

type Sufferer = Tcp & { name: string; kind: Kind; circuit: string | null; pool: string | null; drops: number | null };
type Worst = { accounts: Sufferer[]; more: number };

type Party = { address: string; share: number };
type Signature = {
  src: string | null;
  dst: string | null;
  proto: string | number | null;
  sport: number | null;
  dport: number | null;
  tcp_syn: boolean;
  fragment: boolean;
  size: [number, number];
  sources_repeat: boolean;
  share: number;
};
type Attack = {
  id: number;
  pool: string;
  active: boolean;
  observe: boolean;
  started_at: string;
  ended_at: string;
  seconds: number;
  signature: string;
  signatures: Signature[];
  victims: Party[];
  sources: Party[];
  peak_packets_per_second: number;
  peak_bytes_per_second: number;
  dropped: Count;
  would_drop: Count;
  clients: { offered: Count; lost: Count };
};
type Attacks = { attacks: Attack[]; more: number };

type Ban = { address: string; reason: string; since: string; seconds_left: number | null; dropped: Count };
type Bans = { bans: Ban[]; ban_count: number };

type ChangeRecord = {
  time: string;
  changes: string[];
  count: number;
  cause: string;
  user: number | null;
  operator: string | null;
  token: string | null;
};
type Changes = { changes: ChangeRecord[]; has_more: boolean };

type Listed = { circuit_name: string | null; addresses: string[]; plan: string | null; suspended: boolean };
type Match = { name: string; kind: Kind; container: boolean; subscriber: Listed | null };
type Matches = { matches: Match[]; more: number };

/** The answer to any change, and to its dry run. */
type Outcome = { changed: boolean; changes: string[]; warnings?: (string | { message: string })[]; quotas?: Quota[] };
