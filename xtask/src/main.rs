mod ebpf; mod toolchain;
fn main()->anyhow::Result<()>{ let sh=xshell::Shell::new()?; ebpf::update(&sh) }
