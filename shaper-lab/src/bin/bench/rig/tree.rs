//! A tree of pools and subscribers, and what each is due. Rates are in Mbit/s of whole frames.

#[derive(Clone, Copy)]
pub struct Node {
    /// Among the pools.
    pub parent: Option<usize>,
    pub rate: f64,
    pub min: f64,
    pub weight: u32,
    /// It stands for the addresses that are no subscriber's.
    pub is_unlisted: bool,
}

impl Node {
    pub fn root(rate: f64) -> Self {
        Self { parent: None, rate, min: 0.0, weight: 1, is_unlisted: false }
    }

    pub fn under(self, parent: usize) -> Self {
        Self { parent: Some(parent), ..self }
    }

    /// What it gets at a common `share`, if it could use `demand`.
    fn takes(&self, share: f64, demand: f64) -> f64 {
        (share * f64::from(self.weight)).max(self.min).min(demand)
    }
}

/// The first pool is the root, and a parent comes before its children.
pub struct Tree {
    pub pools: Vec<Node>,
    pub subscribers: Vec<Node>,
}

impl Tree {
    /// One pool, of which each subscriber may take all.
    pub fn flat(rate: f64, subscribers: usize) -> Self {
        let root = Node::root(rate);
        Self { pools: vec![root], subscribers: vec![root.under(0); subscribers] }
    }

    /// One subscriber, and no pool.
    pub fn plan(rate: f64) -> Self {
        Self { pools: Vec::new(), subscribers: vec![Node::root(rate)] }
    }

    /// That of the root.
    pub fn rate(&self) -> f64 {
        self.nodes().next().unwrap().rate
    }

    /// The pools, and then the subscribers.
    pub fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.pools.iter().chain(&self.subscribers)
    }

    /// What each subscriber is due when it is offered so much.
    pub fn dues(&self, offered: &[f64]) -> Vec<f64> {
        let nodes = Vec::from_iter(self.nodes());
        let children =
            |pool| Vec::from_iter((0..nodes.len()).filter(|&it| nodes[it].parent == Some(pool)));
        // Demands are summed towards the root, and then cut down from there.
        let mut rates = [&vec![0.0; self.pools.len()], offered].concat();
        for (index, node) in nodes.iter().enumerate().rev() {
            rates[index] = rates[index].min(node.rate);
            if let Some(parent) = node.parent {
                rates[parent] += rates[index];
            }
        }
        for pool in 0..self.pools.len() {
            let (children, mut low, mut high) = (children(pool), 0.0, rates[pool]);
            for _ in 0..50 {
                let share = f64::midpoint(low, high);
                let taken: f64 = children.iter().map(|&it| nodes[it].takes(share, rates[it])).sum();
                *(if taken < rates[pool] { &mut low } else { &mut high }) = share;
            }
            for child in children {
                rates[child] = nodes[child].takes(high, rates[child]);
            }
        }
        rates.split_off(self.pools.len())
    }
}
