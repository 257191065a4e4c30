//! What ethtool tells of a device.

use std::{collections::BTreeMap, io};

use ethtool::{EthtoolAttr, EthtoolChannelAttr, EthtoolFeatureAttr, EthtoolHeader, EthtoolMessage};
use futures_util::{StreamExt, TryStreamExt};

use super::{Device, Netlink};

impl Netlink {
    /// The names of the offloads that are on, as `ethtool -k` of a recent version gives them.
    pub fn offloads(&self, device: &str) -> io::Result<Vec<String>> {
        let mut ethtool = self.ethtool.clone();
        let replies: Result<Vec<_>, _> = self.runtime.block_on(async {
            ethtool.feature().get(Some(device)).execute().await?.try_collect().await
        });
        let attributes =
            replies.map_err(io::Error::other)?.into_iter().flat_map(|reply| reply.payload.nlas);
        let bits = attributes.flat_map(|attribute| match attribute {
            EthtoolAttr::Feature(EthtoolFeatureAttr::Active(bits)) => bits,
            _ => Vec::new(),
        });
        Ok(bits.filter(|bit| bit.value).map(|bit| bit.name).collect())
    }

    /// Whether it may send through several queues, as of the first call since
    /// [`Self::forget_queues`]. A veth allocates one for each CPU, and uses one.
    pub fn uses_several_queues(&self, device: &Device) -> bool {
        let channels = || self.channels.get_or_init(|| self.sending_channels());
        device.allocated_queues > 1 && channels().get(&device.index) != Some(&1)
    }

    /// `None` if its driver does not tell.
    pub fn receive_queues(&self, device: &Device) -> Option<u32> {
        self.channels_by(|it| matches!(it, EthtoolChannelAttr::RxCount(_))).remove(&device.index)
    }

    pub fn sending_queues(&self, device: &Device) -> Option<u32> {
        self.sending_channels().remove(&device.index)
    }

    fn sending_channels(&self) -> BTreeMap<u32, u32> {
        self.channels_by(|it| matches!(it, EthtoolChannelAttr::TxCount(_)))
    }

    /// The combined channels of each device, and those that `counts` takes.
    fn channels_by(&self, counts: fn(&EthtoolChannelAttr) -> bool) -> BTreeMap<u32, u32> {
        let mut ethtool = self.ethtool.clone();
        self.runtime.block_on(async {
            let Ok(replies) = ethtool.channel().get(None).execute().await else {
                return BTreeMap::new();
            };
            replies
                .filter_map(async |reply| index_and_channels(reply.ok()?.payload, counts))
                .collect()
                .await
        })
    }

    /// The multicast group that hears of each change through ethtool, if the kernel has it.
    pub(super) fn ethtool_group(&self) -> Option<u32> {
        let family = self.runtime.block_on(self.ethtool.handle.resolve_family::<EthtoolMessage>());
        family.ok()?.multicast_groups.get("monitor").copied()
    }
}

fn index_and_channels(
    reply: EthtoolMessage,
    counts: fn(&EthtoolChannelAttr) -> bool,
) -> Option<(u32, u32)> {
    use EthtoolChannelAttr::{CombinedCount, Header, RxCount, TxCount};
    let (mut index, mut channels) = (None, 0);
    for attribute in reply.nlas {
        match attribute {
            EthtoolAttr::Channel(Header(header)) => {
                index = header.into_iter().find_map(|field| match field {
                    EthtoolHeader::DevIndex(index) => Some(index),
                    _ => None,
                });
            }
            EthtoolAttr::Channel(CombinedCount(count)) => channels += count,
            EthtoolAttr::Channel(ref it @ (RxCount(count) | TxCount(count))) if counts(it) => {
                channels += count
            }
            _ => {}
        }
    }
    Some((index?, channels))
}
